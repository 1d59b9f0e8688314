"""The one way in: batches of commands become events and answers, each exactly once."""

from __future__ import annotations

import os
import secrets
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self, cast

from prefix_ledger.core import errors
from prefix_ledger.core.commands import Answer, Command
from prefix_ledger.core.fields import MAX_BATCH
from prefix_ledger.core.rules.decisions import unknown_run
from prefix_ledger.core.validation import validate
from prefix_ledger.postgres import log
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.queries.contacts import Contacts
from prefix_ledger.postgres.queries.runs import ExactName, was_removed
from prefix_ledger.postgres.write.append import Appender, Submission
from prefix_ledger.postgres.write.draft import FIRST_POSITION, Draft, Outdated
from prefix_ledger.postgres.write.flush import Flush
from prefix_ledger.postgres.write.messages import Messenger, Statement
from prefix_ledger.postgres.write.projector import can_be_drafted
from prefix_ledger.postgres.write.run_row import Mark, RunRow
from prefix_ledger.postgres.write.transaction import Change, Transaction
from prefix_ledger.runtime.cycle_collector import no_cycle_search
from prefix_ledger.runtime.retry import retrying

_MAX_BATCH_BYTES = 32 * 2**20  # far from PostgreSQL's 1 GiB a message, even with every character escaped three times
_LEAST_LOCK_PATIENCE = 10.0  # enough to outwait a frozen holder, even with retries switched off
_DRAFTS = 3  # a batch that is outdated so often takes the lock first, and so cannot starve
_IDS_A_WRITER = 2**20
_REGISTER_WRITER = """
INSERT INTO ledger_state.writers (id, host, pid) VALUES (%(id)s, %(host)s, %(pid)s) ON CONFLICT DO NOTHING
"""
_WHO_WROTE = """
SELECT writer FROM ledger_state.events
WHERE run = %(run)s AND position > %(since)s AND writer BETWEEN %(first)s AND %(last)s ORDER BY position LIMIT 1
"""
# An answer may rest on a commit that no synchronous standby has yet, and only a transaction that writes waits for one.
# This writes to PostgreSQL's own log alone, and needs no grant.
_AWAIT_STANDBY: Statement = ("SELECT pg_logical_emit_message(true, 'prefix-ledger', '')", None)


@dataclass
class _Writer:
    """One thread uses it at a time, so an event that bears its id is that thread's.

    When a commit gets no answer, the writer goes on to the next id. The events' id then tells which try made them.
    """

    id: int = field(default_factory=partial(secrets.randbits, 62))


@dataclass
class _Batch:
    """One run's commands for one transaction, over all the tries that they take."""

    run: str
    entries: list[Submission]
    writer: _Writer
    in_doubt: dict[int, list[Answer]] = field(default_factory=dict)  # what each unanswered try decided, by writer's id
    since: int = FIRST_POSITION  # none of those can have an event at this position or before it

    def find_committed_try(self, transaction: Transaction, run: RunRow) -> list[Answer] | None:
        """With the lock held. A draft that is still on its way will be outdated by this writer's next event."""
        if not self.in_doubt:
            return None
        tries = {"run": run.id, "since": self.since, "first": min(self.in_doubt), "last": max(self.in_doubt)}
        return next((self.in_doubt[writer] for (writer,) in transaction.search((_WHO_WROTE, tries))), None)

    def rollouts(self) -> Sequence[str] | None:
        """None if a command is on the run as a whole."""
        if flush := self.entries[0].flush:
            return flush.cuts.rollout
        names = {entry.command.get("rollout", "") for entry in self.entries}
        return None if "" in names else list(names)


class Journal:
    """Safe across forks, and across threads, which do not wait for each other unless they write to the same run.

    It waits `patience` seconds for a run's lock, and then raises `DatabaseUnreachable` with the SQLSTATE 55P03.
    """

    def __init__(self, database: Database, patience: float | None = None) -> None:
        self._database = database
        self.patience = max(database.retry.timeout, _LEAST_LOCK_PATIENCE) if patience is None else patience
        self._free_writers: dict[tuple[int, str], list[_Writer]] = {}  # by process and run
        self._contacts = Contacts()
        self._reached: dict[str, RunRow] = {}  # each run, as this journal last saw it

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._database.close()

    def apply(self, commands: Sequence[object]) -> list[Answer]:
        """An answer for each command, in order. An `Invalid` may stand for a line that could not be parsed, and
        a `Flush` for many cuts. A command may have been through `prepare` already.

        A lost connection is retried, and repeats nothing. After `DatabaseUnreachable` a batch may or may not have been
        committed, and only commands with an `id` are safe to send again.
        """
        with no_cycle_search(len(commands)):
            entries = [sent if isinstance(sent, Submission) else prepare(sent) for sent in commands]
            for run, own in _batches([entry for entry in entries if not entry.answer]):
                with self._writer(run) as writer:
                    answers = retrying(self._database.retry, partial(self._commit, _Batch(run, own, writer)))
                for entry, answer in zip(own, answers, strict=True):
                    entry.answer = answer
        return [entry.answer for entry in entries]

    @contextmanager
    def locked(self, run: str) -> Iterator[Transaction]:
        """A transaction that holds the run's lock for as long as upkeep takes, and commits at the end. Not retried."""
        with self._messenger() as messenger:
            transaction = Transaction(messenger, run, self.patience)
            transaction.lock()
            with transaction.pinging():
                yield transaction
            transaction.commit()

    @contextmanager
    def _writer(self, run: str) -> Iterator[_Writer]:
        free = self._free_writers.setdefault((os.getpid(), run), [])
        try:
            writer = free.pop()
        except IndexError:
            writer = _Writer()
        try:
            yield writer
        finally:
            free.append(writer)

    @contextmanager
    def _messenger(self) -> Iterator[Messenger]:
        with self._database.pool.session("write") as session:
            yield session.kept.get("journal") or session.kept.setdefault("journal", Messenger(session.driver))

    def _commit(self, batch: _Batch) -> list[Answer]:
        """As a draft, if the batch is an ordinary one for a live run. Anything unusual is settled under the lock."""
        with self._messenger() as messenger:
            if not batch.in_doubt and can_be_drafted([entry.command for entry in batch.entries]):
                known = self._reached.get(batch.run) or _look_up(messenger, batch.run)
                if known and all(entry.uid in (None, known.uid) for entry in batch.entries):
                    for _ in range(_DRAFTS):
                        with suppress(Outdated):
                            return self._commit_draft(messenger, batch, replace(known))
            return self._commit_locked(messenger, batch)

    def _commit_draft(self, messenger: Messenger, batch: _Batch, run: RunRow) -> list[Answer]:
        draft, writer = Draft(messenger, run, self.patience), batch.writer.id
        try:
            answers = Appender(draft, run, writer, self._contacts).append(batch.entries)
        except LookupError:  # two reads saw different moments. If that is not the cause, it is raised under the lock
            raise Outdated from None
        with self._committing(draft, batch, run, answers, run.position - FIRST_POSITION):
            draft.commit(range(writer, writer + _IDS_A_WRITER), batch.rollouts())
        return answers

    def _commit_locked(self, messenger: Messenger, batch: _Batch) -> list[Answer]:
        transaction = Transaction(messenger, batch.run, self.patience)
        transaction.lock()
        with transaction.pinging():
            run = self._open(transaction, batch)
            answers = run and batch.find_committed_try(transaction, run)
            answers = answers or self._decide_locked(transaction, batch, run)
        events = run.position - run.last.position if run else 0
        with self._committing(transaction, batch, run, answers, events) if run else nullcontext():
            transaction.commit()
        return answers

    @contextmanager
    def _committing(
        self, change: Change, batch: _Batch, run: RunRow, answers: list[Answer], events: int
    ) -> Iterator[None]:
        """Surrounds the commit of a try, whichever way it took. By its end, `run.position` is a real one."""
        writer, registered = batch.writer.id, change.messenger.writers
        if not events:
            change.send(_AWAIT_STANDBY)
        elif writer not in registered:
            change.send((_REGISTER_WRITER, {"id": writer, "host": socket.gethostname(), "pid": os.getpid()}))
        try:
            yield
        except Outdated:
            raise
        except BaseException:
            batch.in_doubt[writer], batch.since = answers, min(batch.since, run.last.position)
            batch.writer.id += 1
            raise
        if events:
            registered.add(writer)
            run.last = Mark(run.position, writer)
        if batch.entries[0].flush:  # a shard sets its interval by what its flushes cost the run
            answers[0]["lock_seconds"] = change.lock_seconds
        known = self._reached.get(run.name)
        if run.mode == "live" and (known is None or known.uid != run.uid or run.last.position >= known.last.position):
            self._reached[run.name] = run

    def _open(self, transaction: Transaction, batch: _Batch) -> RunRow | None:
        reached = self._reached.get(batch.run)
        run = RunRow.find(transaction, batch.run, reached.last.position if reached else 0)
        if run is None and any(entry.command["op"] == "start" and entry.uid is None for entry in batch.entries):
            return RunRow.create(transaction, batch.run)
        if run and reached and reached.uid == run.uid and run.mode == "live":
            if run.has_lost(reached.last):
                raise errors.HistoryRewound(
                    f"run {run.name!r} has lost the event that it had at position {reached.last.position}",
                    {"expected": reached.last.position, "actual": run.position},
                )
            run.hints = reached.hints
        return run

    def _decide_locked(self, transaction: Transaction, batch: _Batch, run: RunRow | None) -> list[Answer]:
        refusals = [_why_not(run, batch.run, entry.uid) for entry in batch.entries]
        taken = [entry for entry, refusal in zip(batch.entries, refusals, strict=True) if refusal is None]
        answers = Appender(transaction, run, batch.writer.id, self._contacts).append(taken) if run and taken else []
        decided = iter(answers)
        return [next(decided) if refusal is None else errors.answer_from(refusal) for refusal in refusals]


def _look_up(messenger: Messenger, name: str) -> RunRow | None:
    return RunRow.from_rows(name, messenger.exchange([messenger.render(RunRow.query(name))])[0])


def _why_not(run: RunRow | None, name: str, uid: str | None) -> errors.Refusal | None:
    """These refusals leave no event. So a command for a removed run leaves none in a run that has its name now."""
    if uid is not None and (run is None or run.uid != uid):
        return was_removed(name)
    if run is None:
        return unknown_run(name)
    return None if run.mode == "live" else errors.RunReadOnly(f"run {name!r} is {run.mode}")


def prepare(sent: object) -> Submission:
    """Validates and serialises before any lock is taken."""
    if isinstance(sent, errors.Invalid):
        return Submission({}, "", errors.answer_from(sent))
    if isinstance(sent, Flush):
        return Submission({"op": "flush", "run": str(sent.run)}, "", {}, _uid_in(sent.run), sent)
    try:
        command = validate(sent)
    except errors.Invalid as invalid:
        return Submission({}, "", errors.answer_from(invalid))
    return Submission(command, log.data_of(command), {}, _uid_in(cast(Command, sent)["run"]))


def _uid_in(name: str) -> str | None:
    return name.uid if isinstance(name, ExactName) else None


def _batches(entries: list[Submission]) -> Iterator[tuple[str, list[Submission]]]:
    """Each fits one transaction, and a flush has its own. Only the order within a run matters."""
    by_run: dict[str, list[Submission]] = {}
    for entry in entries:
        by_run.setdefault(entry.command["run"], []).append(entry)
    for run, own in by_run.items():
        batch: list[Submission] = []
        size = 0
        for entry in own:
            if batch and (len(batch) >= MAX_BATCH or size > _MAX_BATCH_BYTES or entry.flush or batch[0].flush):
                yield run, batch
                batch, size = [], 0
            batch.append(entry)
            size += len(entry.data)
        yield run, batch
