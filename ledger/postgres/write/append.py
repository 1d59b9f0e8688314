"""From a run's commands to their answers, and to the writes that record them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from prefix_ledger.core.commands import Answer, Command
from prefix_ledger.core.events import Event
from prefix_ledger.core.rules.decisions import submit
from prefix_ledger.core.validation import validate
from prefix_ledger.postgres import log
from prefix_ledger.postgres.queries.contacts import Contacts, senders
from prefix_ledger.postgres.write.bulk_cut import append_cuts
from prefix_ledger.postgres.write.flush import Flush
from prefix_ledger.postgres.write.projector import Segment, split_into_segments
from prefix_ledger.postgres.write.run_row import RunRow
from prefix_ledger.postgres.write.transaction import Change


@dataclass(slots=True)
class Submission:
    command: Command
    data: str  # for the log
    answer: Answer
    uid: str | None = None  # of the only run that may take it
    flush: Flush | None = None  # then `command` has only its op and its run


@dataclass
class Appender:
    change: Change
    run: RunRow
    writer: int
    contacts: Contacts

    def append(self, entries: Sequence[Submission]) -> list[Answer]:
        """A flush comes alone. The answers hold once the change has committed."""
        if flush := entries[0].flush:
            return [{"ok": True, "decided": dict(enumerate(self._append_flush(flush)))}]
        return [answer for part in split_into_segments(entries, attrgetter("command")) for answer in self._decide(part)]

    def _append_flush(self, flush: Flush) -> list[Answer]:
        """Gives no answers if all its cuts were accepted together."""
        if (shards := append_cuts(self.change, self.run, self.writer, flush)) is None:
            return self._decide([Submission(cut, log.data_of(cut), {}) for cut in map(validate, flush.commands())])
        self.contacts.note(self.change, self.run.id, () if flush.incarnation is None else shards)
        return []

    def _decide(self, entries: Sequence[Submission]) -> list[Answer]:
        segment = Segment.of(self.change, self.run, [entry.command for entry in entries])
        segment.load()
        answers: list[Answer] = []
        events: list[Event] = []
        data: list[str] = []
        for entry in entries:
            answer, event = submit(segment.state, entry.command, segment.loader.by_id)
            answers.append(answer)
            if event is not None:
                events.append(event)
                data.append(entry.data)
        if events:
            self.change.send(log.append(self.run.id, self.writer, events, data))
            segment.write(events)
            self.contacts.note(self.change, self.run.id, senders(segment.state, events))
        return answers
