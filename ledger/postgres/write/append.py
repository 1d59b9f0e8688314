"""From a run's commands to their answers and writes, inside a transaction that holds its lock."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from prefix_ledger.core.commands import Answer, Command
from prefix_ledger.core.events import Event
from prefix_ledger.core.rules.decisions import submit
from prefix_ledger.postgres.load.scope import Scope
from prefix_ledger.postgres.load.unused_names import screen
from prefix_ledger.postgres.projections import Row
from prefix_ledger.postgres.queries.contacts import Contacts, senders
from prefix_ledger.postgres.write import log_rows
from prefix_ledger.postgres.write.projector import LockedRun, Segment, split_into_segments
from prefix_ledger.postgres.write.transaction import Transaction
from prefix_ledger.runtime.cycle_collector import no_cycle_search

SLICE = 512  # commands, whose writes about fill a socket's buffer
_SLICES_READ_AHEAD = 2
_MANY_ROWS = 2000
_LOAD_LITTLE = frozenset({"admit", "cut"})
_MOST_THAT_MAY_LOAD_MUCH = 32


@dataclass(slots=True)
class Submission:
    command: Command
    data: str  # for the log, or empty until that is written
    answer: Answer
    uid: str | None = None  # of the only run that may take it


def is_small(entries: Sequence[Submission]) -> bool:
    """Whether their reads are few enough to be sent again with each try for the lock."""
    if len(entries) > SLICE or not all("rollout" in entry.command for entry in entries):
        return False
    return sum(entry.command["op"] not in _LOAD_LITTLE for entry in entries) <= _MOST_THAT_MAY_LOAD_MUCH


class Appender:
    """It sends the writes without waiting for them."""

    def __init__(self, transaction: Transaction, run: LockedRun, writer: int, contacts: Contacts) -> None:
        self._transaction, self._run, self._writer, self._contacts = transaction, run, writer, contacts

    def append(self, entries: Sequence[Submission]) -> None:
        with self._transaction.pinging(), no_cycle_search():
            for part in split_into_segments(entries, attrgetter("command")):
                commands = [entry.command for entry in part]
                if len(commands) > SLICE and self._screen_for_slicing(commands):
                    self._append_in_slices(part)
                else:
                    segment = Segment.of(self._transaction, self._run, commands)
                    self._append_segment(part, segment, self._transaction.stream(segment.first_reads))

    def append_loaded(self, entries: Sequence[Submission], segment: Segment, first_rows: Sequence[list[Row]]) -> None:
        """For a small batch whose first reads came with the lock. Few commands can still bring many rows."""
        if sum(map(len, first_rows)) < _MANY_ROWS:
            self._append_segment(entries, segment, first_rows)
            return
        with self._transaction.pinging(), no_cycle_search():
            self._append_segment(entries, segment, first_rows)

    def _screen_for_slicing(self, commands: Sequence[Command]) -> bool:
        """Asks the server whether all ids and keys are new. Then commands on different rollouts cannot meet."""
        if not all("rollout" in command for command in commands):
            return False
        ids, keys = ([command[name] for command in commands if name in command] for name in ("id", "key"))
        screened = self._transaction.stream([screen(self._run.id, ids, keys)])
        distinct = len(set(ids)) == len(ids) and len(set(keys)) == len(keys)
        return next(screened) == [(False, False)] and distinct

    def _append_in_slices(self, entries: Sequence[Submission]) -> None:
        """The server writes the slice before, and reads for those after, while Python decides one."""
        parts = (entries[start : start + SLICE] for start in range(0, len(entries), SLICE))
        waiting: deque[tuple[Sequence[Submission], Segment, Iterator[list[Row]]]] = deque()
        for part in parts:
            needs = Scope.of([entry.command for entry in part])
            needs.ids, needs.new_keys = set(), set()  # screened already
            while not all(earlier.needs.rollouts.isdisjoint(needs.rollouts) for _, earlier, _ in waiting):
                self._append_segment(*waiting.popleft())  # these reads must see its writes
            segment = Segment(self._run.id, self._run.name, needs, self._run.hints)
            waiting.append((part, segment, self._transaction.stream(segment.first_reads)))
            if len(waiting) > _SLICES_READ_AHEAD:
                self._append_segment(*waiting.popleft())
        while waiting:
            self._append_segment(*waiting.popleft())

    def _append_segment(self, entries: Sequence[Submission], segment: Segment, first_rows: Iterable[list[Row]]) -> None:
        transaction, run, state, by_id = self._transaction, self._run, segment.state, segment.by_id
        segment.load(transaction, run, first_rows)
        events: list[Event] = []
        data: list[str] = []
        for entry in entries:
            entry.answer, event = submit(state, entry.command, by_id)
            if event is not None:
                events.append(event)
                data.append(entry.data)
        if events:
            transaction.start(log_rows.append(run.id, self._writer, events, data))
            for statement in segment.writes(run, events):
                transaction.send(statement)
            for statement in self._contacts.note(run.id, senders(state, events)):
                transaction.send(statement)
