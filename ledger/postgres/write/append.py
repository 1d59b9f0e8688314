"""From a run's commands to their answers and writes, inside a transaction that holds its lock."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from operator import attrgetter
from typing import NamedTuple

from prefix_ledger.core.commands import Answer, Command
from prefix_ledger.core.events import Event
from prefix_ledger.core.rules.decisions import submit
from prefix_ledger.core.validation import validate
from prefix_ledger.postgres import log
from prefix_ledger.postgres.load.scope import Scope
from prefix_ledger.postgres.load.unused_names import screen, screen_flush
from prefix_ledger.postgres.projections import Row
from prefix_ledger.postgres.queries.contacts import Contacts, senders
from prefix_ledger.postgres.write.flush import Flush
from prefix_ledger.postgres.write.flush_slice import FlushSlice
from prefix_ledger.postgres.write.projector import LockedRun, Segment, split_into_segments
from prefix_ledger.postgres.write.transaction import Statement, Transaction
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
    flush: Flush | None = None  # then `command` has only its op and its run


class EarlyReads(NamedTuple):
    """A small batch for a known run reads in the round trip that takes the lock, and so holds that for one."""

    part: Segment | FlushSlice
    statements: list[Statement]

    @classmethod
    def of(cls, run: LockedRun, entries: Sequence[Submission]) -> EarlyReads | None:
        """Only if they are few enough to be sent again with each try for the lock."""
        if len(entries) == 1 and (flush := entries[0].flush) and len(flush) <= SLICE:
            whole = FlushSlice(run.id, flush, run.hints)
            return cls(whole, [screen_flush(run.id, flush), *whole.first_reads])
        commands = [entry.command for entry in entries]
        if len(commands) > SLICE or not all("rollout" in command for command in commands):
            return None
        if sum(command["op"] not in _LOAD_LITTLE for command in commands) > _MOST_THAT_MAY_LOAD_MUCH:
            return None
        segment = Segment(run.id, run.name, Scope.of(commands), run.hints)
        return cls(segment, segment.first_reads)


class Appender:
    """It sends the writes without waiting for them."""

    def __init__(self, transaction: Transaction, run: LockedRun, writer: int, contacts: Contacts) -> None:
        self._transaction, self._run, self._writer, self._contacts = transaction, run, writer, contacts

    def append(self, entries: Sequence[Submission]) -> None:
        with self._transaction.pinging(), no_cycle_search():
            for are_single, group in groupby(entries, lambda entry: entry.flush is None):
                if are_single:
                    self._append_singly(list(group))
                    continue
                for entry in group:
                    if entry.flush:
                        entry.answer = {"ok": True, "decided": self._append_flush(entry.flush)}

    def append_loaded(self, entries: Sequence[Submission], early: EarlyReads, first_rows: Sequence[list[Row]]) -> None:
        """Few commands can still bring many rows."""
        if isinstance(early.part, FlushSlice):
            [[(may_be_used,)], *rows] = first_rows
            decided = self._decide_singly(early.part.flush) if may_be_used else self._append_slice(early.part, rows)
            entries[0].answer = {"ok": True, "decided": dict(enumerate(decided))}
        elif sum(map(len, first_rows)) < _MANY_ROWS:
            self._append_segment(entries, early.part, first_rows)
        else:
            with self._transaction.pinging(), no_cycle_search():
                self._append_segment(entries, early.part, first_rows)

    def _append_flush(self, flush: Flush) -> dict[int, Answer]:
        """Gives the answers that were decided singly. No cut changes another's call, so slices can be read ahead."""
        run, stream = self._run, self._transaction.stream
        screened = stream([screen_flush(run.id, flush)])
        slices = (FlushSlice(run.id, flush.part(start, SLICE), run.hints) for start in range(0, len(flush), SLICE))
        reading = ((each, stream(each.first_reads)) for each in slices)
        waiting = deque(islice(reading, _SLICES_READ_AHEAD))
        if next(screened)[0][0]:
            return dict(enumerate(self._decide_singly(flush)))
        decided: dict[int, Answer] = {}
        for start in range(0, len(flush), SLICE):
            decided.update(enumerate(self._append_slice(*waiting.popleft()), start))
            waiting.extend(islice(reading, 1))
        return decided

    def _append_slice(self, part: FlushSlice, first_rows: Iterable[list[Row]]) -> list[Answer]:
        """Gives no answers if all its cuts were accepted."""
        if not part.append(self._transaction, self._run, self._writer, first_rows):
            return self._decide_singly(part.flush)
        for statement in self._contacts.note(self._run.id, () if part.flush.incarnation is None else part.shards):
            self._transaction.send(statement)
        return []

    def _decide_singly(self, flush: Flush) -> list[Answer]:
        entries = [Submission(validate(command), "", {}) for command in flush.commands()]
        self._append_singly(entries)
        return [entry.answer for entry in entries]

    def _append_singly(self, entries: Sequence[Submission]) -> None:
        for part in split_into_segments(entries, attrgetter("command")):
            commands = [entry.command for entry in part]
            if len(commands) > SLICE and self._screen_for_slicing(commands):
                self._append_in_slices(part)
            else:
                segment = Segment.of(self._transaction, self._run, commands)
                self._append_segment(part, segment, self._transaction.stream(segment.first_reads))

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
                data.append(entry.data or log.data_of(entry.command))
        if events:
            transaction.start([log.append(run.id, self._writer, events, data)])
            for statement in segment.writes(run, events):
                transaction.send(statement)
            for statement in self._contacts.note(run.id, senders(state, events)):
                transaction.send(statement)
