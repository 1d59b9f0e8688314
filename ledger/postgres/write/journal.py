"""The one way in: batches of commands become events and answers, each exactly once."""

from __future__ import annotations

import os
import secrets
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby, starmap
from operator import attrgetter
from typing import Self, cast

import psycopg

from prefix_ledger.core import errors
from prefix_ledger.core.commands import Answer, Command
from prefix_ledger.core.fields import MAX_BATCH
from prefix_ledger.core.rules.decisions import unknown_run
from prefix_ledger.core.validation import validate
from prefix_ledger.postgres import log
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.projections import Row
from prefix_ledger.postgres.queries.contacts import Contacts
from prefix_ledger.postgres.queries.runs import ExactName, was_removed
from prefix_ledger.postgres.write.append import Appender, EarlyReads, Submission
from prefix_ledger.postgres.write.flush import Flush, flush_at
from prefix_ledger.postgres.write.pipeline import Wire
from prefix_ledger.postgres.write.projector import LockedRun
from prefix_ledger.postgres.write.transaction import COMMIT, Statement, Transaction
from prefix_ledger.runtime.cycle_collector import no_cycle_search
from prefix_ledger.runtime.retry import retrying

_MAX_BATCH_BYTES = 64 * 2**20  # far from PostgreSQL's 1 GiB a message
_MAX_BATCH_RUNS = 32  # each takes a slot in the server's lock table
_LEAST_LOCK_PATIENCE = 10.0  # enough to outwait a frozen holder, even with retries switched off
_REGISTER_WRITER = """
INSERT INTO ledger_state.writers (id, host, pid) VALUES (%(id)s, %(host)s, %(pid)s) ON CONFLICT DO NOTHING
"""
_WROTE = "SELECT FROM ledger_state.events WHERE run = %(run)s AND position = %(position)s AND writer = %(writer)s"
# An answer may rest on a commit that no synchronous standby has yet, and only a transaction that writes waits for one.
# This writes to PostgreSQL's own log alone, and needs no grant.
_AWAIT_STANDBY: Statement = ("SELECT pg_logical_emit_message(true, 'prefix-ledger', '')", None)

_Batch = dict[str, list[Submission]]  # by run
_Reached = dict[str, LockedRun]


@dataclass
class _Line:
    """What a connection keeps from one transaction to the next."""

    wire: Wire
    writers: set[int] = field(default_factory=set)  # that it has registered. The next may meet a restored database


class _Busy(Exception):
    """One of a batch's several runs is locked."""


class Journal:
    """Safe across forks, and across threads, which do not wait for each other unless they write to the same run.

    It waits `patience` seconds for a run's lock, and then raises `DatabaseUnreachable` with the SQLSTATE 55P03.
    """

    def __init__(self, database: Database, patience: float | None = None) -> None:
        self._database = database
        self.patience = max(database.retry.timeout, _LEAST_LOCK_PATIENCE) if patience is None else patience
        self._free_ids: dict[int, list[int]] = {}  # by process
        self._contacts = Contacts()
        self._reached: dict[str, LockedRun] = {}  # each run, as this journal last saw it

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._database.close()

    @contextmanager
    def _writer(self) -> Iterator[int]:
        """An id that no other thread is writing under, so that an event which bears it is this thread's."""
        free = self._free_ids.setdefault(os.getpid(), [])
        try:
            writer = free.pop()
        except IndexError:
            writer = secrets.randbits(63)
        try:
            yield writer
        finally:
            free.append(writer)

    def apply(self, commands: Sequence[object]) -> list[Answer]:
        """An answer for each command, in order. An `Invalid` may stand for a line that could not be parsed, and
        a `Flush` for many cuts. A command may have been through `prepare` already.

        A lost connection is retried, and repeats nothing. After `DatabaseUnreachable` a batch may or may not have been
        committed, and only commands with an `id` are safe to send again.
        """
        with no_cycle_search(len(commands)):
            return self._apply(commands)

    def _apply(self, commands: Sequence[object]) -> list[Answer]:
        entries = [sent if isinstance(sent, Submission) else prepare(sent) for sent in commands]
        with self._writer() as writer:
            for batch in _batches([entry for entry in entries if not entry.answer]):
                try:
                    self._commit(batch, writer)
                except _Busy:  # waiting for all at once would keep the free runs locked too
                    for name, own in batch.items():
                        self._commit({name: own}, writer)
        return [entry.answer for entry in entries]

    @contextmanager
    def locked(self, run: str) -> Iterator[Transaction]:
        """A transaction that holds the run's lock for as long as upkeep takes, and commits at the end. Not retried."""
        with self._transaction() as (transaction, _):
            transaction.lock([run], self.patience)
            with transaction.pinging():
                yield transaction
            transaction.run([COMMIT])

    @contextmanager
    def _transaction(self) -> Iterator[tuple[Transaction, set[int]]]:
        """Gives the writers that its connection has registered too."""
        with self._database.pool.session("write") as session:
            line = session.kept.get("journal") or session.kept.setdefault("journal", _Line(Wire(session.driver)))
            line.wire.enter()
            yield Transaction(line.wire), line.writers
            line.wire.leave()

    def _commit(self, batch: _Batch, writer: int) -> None:
        gathered: list[tuple[Submission, Flush, list[Submission]]] = []
        self._commit_gathered({name: list(_as_flushes(own, gathered)) for name, own in batch.items()}, writer)
        for whole, flush, cuts in gathered:
            for cut, answer in zip(cuts, flush.answers(whole.answer), strict=True):
                cut.answer = answer

    def _commit_gathered(self, batch: _Batch, writer: int) -> None:
        in_doubt: Statement | None = None  # finds the first event of a try whose COMMIT had no answer
        runs: list[LockedRun] = []
        reached = {name: self._reached[name] for name in batch if name in self._reached}

        def attempt() -> None:
            nonlocal in_doubt, runs
            with self._transaction() as (transaction, registered):
                found, early = self._lock(transaction, batch, reached, may_split=len(batch) > 1 and not in_doubt)
                # With the lock held, that try is over. Only this writer's can have put its id at that position.
                if in_doubt and transaction.run([in_doubt])[0]:
                    transaction.run([_AWAIT_STANDBY, COMMIT])
                    return
                in_doubt = None
                runs, first_event = self._append(transaction, batch, reached, writer, found, early)
                unsent: list[Statement] = []
                if first_event and writer not in registered:
                    identity = {"id": writer, "host": socket.gethostname(), "pid": os.getpid()}
                    unsent.append((_REGISTER_WRITER, identity))
                if runs and not first_event:
                    unsent.append(_AWAIT_STANDBY)
                in_doubt = first_event
                transaction.run([*unsent, COMMIT])
                if first_event:
                    registered.add(writer)

        retrying(self._database.retry, attempt)
        for run in runs:
            if self._reached.get(run.name) is reached.get(run.name) or run.position > self._reached[run.name].position:
                self._reached[run.name] = run

    def _lock(
        self, transaction: Transaction, batch: _Batch, reached: _Reached, *, may_split: bool
    ) -> tuple[list[list[Row]], EarlyReads | None]:
        """Gives each run's own row, and after those the rows of any early reads."""
        early: EarlyReads | None = None

        def reads() -> list[Statement]:
            nonlocal early
            [(first, entries), *others] = batch.items()
            early = EarlyReads.of(reached[first], entries) if first in reached and not others else None
            positions = {name: reached[name].position if name in reached else 0 for name in batch}
            return [*starmap(LockedRun.query, positions.items()), *(early.statements if early else ())]

        try:
            return transaction.lock(batch, 0 if may_split else self.patience, then=reads), early
        except psycopg.errors.LockNotAvailable:
            if may_split:
                raise _Busy from None
            raise

    def _append(
        self,
        transaction: Transaction,
        batch: _Batch,
        reached: _Reached,
        writer: int,
        found: list[list[Row]],
        early: EarlyReads | None,
    ) -> tuple[list[LockedRun], Statement | None]:
        """Gives the runs that took commands, and the query for a first event, if any was appended."""
        runs, first_event = [], None
        for (name, sent), rows in zip(batch.items(), found, strict=False):
            run = LockedRun.from_rows(name, rows)
            entries = _meant_for(run, name, sent)
            if entries and (run := _open(transaction, name, run, reached.get(name), entries)):
                before, appender = run.position, Appender(transaction, run, writer, self._contacts)
                if early and early.part.run == run.id:
                    appender.append_loaded(entries, early, found[1:])
                else:
                    appender.append(entries)
                runs.append(run)
                if run.position > before:
                    run.last_writer = writer
                    first_event = (_WROTE, {"run": run.id, "position": before + 1, "writer": writer})
        return runs, first_event


def _as_flushes(
    entries: list[Submission], gathered: list[tuple[Submission, Flush, list[Submission]]]
) -> Iterator[Submission]:
    """Cuts that were sent singly are gathered too, and noted with the one that stands for them."""
    for _, group in groupby(entries, attrgetter("uid")):
        own, start = list(group), 0
        commands = [entry.command for entry in own]
        while start < len(own):
            entry, flush = own[start], flush_at(commands, start)
            if flush:
                entry = Submission({"op": "flush", "run": flush.run}, "", {}, entry.uid, flush)
                gathered.append((entry, flush, own[start : start + len(flush)]))
            yield entry
            start += len(flush) if flush else 1


def _meant_for(run: LockedRun | None, name: str, entries: list[Submission]) -> list[Submission]:
    """Those that are for a removed run get their answer here, and leave no event in one that has its name now."""
    accepted = (None, run and run.uid)
    for entry in entries:
        if entry.uid not in accepted:
            entry.answer = errors.answer_from(was_removed(name))
    return [entry for entry in entries if entry.uid in accepted]


def _open(
    transaction: Transaction, name: str, run: LockedRun | None, reached: LockedRun | None, entries: list[Submission]
) -> LockedRun | None:
    """The run, if it can take commands. Otherwise its entries get their answer here."""
    if run is None and any(entry.command["op"] == "start" for entry in entries):
        run = LockedRun.create(transaction, name)
    if run is None or run.mode != "live":
        refusal = unknown_run(name) if run is None else errors.RunReadOnly(f"run {name!r} is {run.mode}")
        for entry in entries:
            entry.answer = errors.answer_from(refusal)
        return None
    if reached and reached.uid == run.uid:
        _refuse_if_rewound(run, reached)
        run.hints = reached.hints
    return run


def _refuse_if_rewound(run: LockedRun, reached: LockedRun) -> None:
    """Other writers may already have filled the lost positions again, so the position alone does not tell."""
    if run.earlier_writer != reached.last_writer:
        raise errors.HistoryRewound(
            f"run {run.name!r} has lost the event that it had at position {reached.position}",
            {"expected": reached.position, "actual": run.position},
        )


def prepare(sent: object) -> Submission:
    """Validates and serialises before any lock is taken. Cuts are small, and most need no JSON."""
    if isinstance(sent, errors.Invalid):
        return Submission({}, "", errors.answer_from(sent))
    if isinstance(sent, Flush):
        return Submission({"op": "flush", "run": str(sent.run)}, "", {}, _uid_in(sent.run), sent)
    try:
        command = validate(sent)
    except errors.Invalid as invalid:
        return Submission({}, "", errors.answer_from(invalid))
    data = "" if command["op"] == "cut" else log.data_of(command)
    return Submission(command, data, {}, _uid_in(cast(Command, sent)["run"]))


def _uid_in(name: str) -> str | None:
    return name.uid if isinstance(name, ExactName) else None


def _batches(entries: list[Submission]) -> Iterator[_Batch]:
    """Each fits one transaction. Runs are independent, so only the order within a run matters."""
    batch: _Batch = {}
    count = size = 0
    for entry in entries:
        run = entry.command["run"]
        if count >= MAX_BATCH or size > _MAX_BATCH_BYTES or (len(batch) == _MAX_BATCH_RUNS and run not in batch):
            yield batch
            batch, count, size = {}, 0, 0
        batch.setdefault(run, []).append(entry)
        count, size = count + (len(entry.flush) if entry.flush else 1), size + len(entry.data)
    if batch:
        yield batch
