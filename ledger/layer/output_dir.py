"""Finding the run that a trainer's job carries on. The run travels with the weights, and not with a path.

A save names its run. Until the first save, only a file in the trainer's output folder does, so a job whose folder was
deleted is a new job. The job keeps that file locked, so that a second job can tell that the first is alive.
"""

from __future__ import annotations

import errno
import fcntl
import logging
import os
import re
import socket
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from prefix_ledger.client.ledger import Ledger
from prefix_ledger.client.link import RunLink
from prefix_ledger.client.restore.launch_notes import Notes
from prefix_ledger.core import errors
from prefix_ledger.gc.background import BackgroundCollector
from prefix_ledger.layer.identity import digest
from prefix_ledger.layer.job import Job
from prefix_ledger.layer.opening import open_job
from prefix_ledger.layer.saves import Save
from prefix_ledger.postgres.database import URL_VARIABLE
from prefix_ledger.postgres.queries.runs import RunRecord, all_runs, find_run

_OWN = "_prefix_ledger"  # transformers does not upload to the Hub what begins with an underscore
_HOME = "output_dir"  # in a run's meta, the folder in which it began
_LEASE_SECONDS = 120.0  # a network file system keeps a dead machine's locks for a while, NFS for 90 s
_NEW_PART = r"\.[0-9a-f]{8}"

_log = logging.getLogger("prefix_ledger")


def _name_for(folder: Path, trainer: str) -> str:
    """Format 2 gave this name to every job in the folder. Today it is how their names begin."""
    readable = re.sub(r"[^A-Za-z0-9._-]+", "-", folder.name).lstrip("._-")[:100] or trainer
    return f"{readable}-{digest(str(folder))[:8]}"


class OutputDir:
    """The run for a job that writes to `path` and has loaded `saved`. It changes nothing before `open_job`.

    With `resume=False` it is a new job. `run` is the user's own name for it, which is taken over even if it is alive.
    `trainer` stands in for a folder's name that has no letter. `is_of_format_2` says that release 0.2.0 had it last.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        saved: Save,
        *,
        trainer: str = "job",
        resume: bool = True,
        run: str | None = None,
        url: str | None = None,
        store: str | os.PathLike[str] | None = None,
    ) -> None:
        self._path, self._saved, self._resume = Path(path).resolve(), saved, resume
        self._url, self._store, self._trainer = url, store, trainer
        self._family = _name_for(self._path, trainer) if run is None else run
        self._held = ExitStack()
        with Ledger.connect(url) as ledger:
            self._link = ledger._link
            runs = {record.name: record for record in all_runs(self._link.database)}
            noted = {file.stem for file in (self._path / _OWN).glob("*.run")}
            self._earlier = {name: each for name, each in runs.items() if name in noted or self._is_of_the_family(name)}
            fitting = self._fitting(runs, noted) if resume else []
            if run is None:
                self.name = next((each.name for each in fitting if self._take(each)), None) or self._new_name()
            else:
                self.name = next((each.name for each in fitting if self._is_of_the_family(each.name)), run)
            self._record = runs.get(self.name)
            self.is_of_format_2 = self._record is not None and not self._has_weights(self._record)

    def _is_of_the_family(self, name: str) -> bool:
        return re.fullmatch(f"{re.escape(self._family)}({_NEW_PART})?", name) is not None

    def _new_name(self) -> str:
        return f"{self._family}.{uuid.uuid4().hex[:8]}"

    def _handle(self, record: RunRecord) -> RunLink:
        return RunLink(self._link, record, record.launch)

    def _has_weights(self, record: RunRecord) -> bool:
        return Notes.of(self._handle(record).queries.launches(record.launch)[-1].meta).weights is not None

    def _fitting(self, runs: dict[str, RunRecord], noted: set[str]) -> list[RunRecord]:
        """The best first. A start without `resume` that was stopped before it trained must not hide an earlier run."""

        def merit(record: RunRecord) -> tuple[bool, bool, int]:
            return record.name in noted, self._handle(record).redo_queries.count_unsaved() > 0, record.id

        saved = self._saved
        named = saved.run or _name_for(saved.folder.resolve().parent if saved.folder else self._path, self._trainer)
        found = [runs[name] for name in runs.keys() & {*noted, self._family, named} if self._fits(runs[name])]
        return sorted(found, key=merit, reverse=True)

    def _take(self, record: RunRecord) -> bool:
        if not (is_free := self._lock(record, _LEASE_SECONDS)):
            _log.warning("run %s has a job that is alive, so this job is a new one. run= would take over", record.name)
        return is_free

    def _fits(self, record: RunRecord) -> bool:
        """Older weights roll a run back. So a job that takes them from another job's folder leaves that run alone."""
        retained = self._handle(record).queries.retained_checkpoints()
        labels = {row.label for row in retained if row.checkpoint in (record.head, record.open)}
        if self._saved.label in labels and not record.finished:
            return True
        is_its_save = self._saved.run == record.name or self._saved.label in {row.label for row in retained}
        return self._saved.folder is not None and is_its_save and record.name in self._earlier

    def _lock(self, record: RunRecord, patience: float) -> bool:
        """In the folder where the run began too, since that is the one that every later job can find."""
        home = (self._handle(record).queries.meta() or {}).get(_HOME, self._path)
        files = {Path(folder, _OWN, f"{record.name}.run") for folder in (home, self._path)}
        return all(self._hold(file, patience) for file in files if file.exists())

    def _hold(self, file: Path, patience: float = 0) -> bool:
        """This kind of lock is not inherited, so a data loader that outlives a killed trainer does not keep it."""
        deadline, here = time.monotonic() + patience, socket.gethostname()
        while True:
            try:
                opened = self._held.enter_context(file.open("a+"))
                fcntl.lockf(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)
                opened.truncate(0)
                opened.write(here)
                opened.flush()
            except OSError as error:
                if error.errno != errno.EAGAIN:
                    return True  # another user's folder, or a file system without locks
                if file.read_text() == here or time.monotonic() >= deadline:
                    return False
                time.sleep(1)
            else:
                return True

    def open_job(self, **options: Any) -> Job:
        """The options are the others of `open_job`. Leaving this object's `with` block closes the job."""
        if not self._resume:
            options["forward"] = False
        try:
            return self._open(options)
        except (errors.WrongStore, errors.StoreUnreachable) as lost:
            if self._store is not None:
                raise
            _log.warning("run %s has lost its store, so a new run starts from these weights: %s", self.name, lost)
            self.name, self._record = self._new_name(), None
            return self._open(options)

    def _open(self, options: dict[str, Any]) -> Job:
        store, own = self._store, self._path / _OWN
        if store is None and self._record is None and (self._url or os.environ.get(URL_VARIABLE)):
            store = own / "store"  # the job may restart on another machine, where only its checkpoints are to be had
        options = {"meta": {_HOME: str(self._path)}, **options}
        job = self._held.enter_context(open_job(self.name, url=self._url, store=store, saved=self._saved, **options))
        own.mkdir(parents=True, exist_ok=True)
        self._hold(own / f"{self.name}.run")
        return job

    def finish(self, job: Job) -> None:
        """Finishes the job's run, and frees what the runs that it has replaced still hold."""
        job.finish()
        replaced = [record for name, record in self._earlier.items() if name != self.name and not record.finished]
        for record in replaced if job.protected else ():
            with suppress(errors.LedgerError), Ledger.connect(self._url, retry=job.run._link.link.retry) as ledger:
                self._link = ledger._link
                # A job whose folder was deleted has no lock, and shows only by its events that it is alive.
                now = find_run(self._link.database, record.name)
                if now is not None and now.position == record.position and self._lock(record, 0):
                    run = ledger.attach(record.name)
                    run.finish()
                    run.release_checkpoints()
                    collector = BackgroundCollector(self._url, record.name)
                    collector.stop(last_pass=True)
                    collector.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._held.__exit__(*exception)
