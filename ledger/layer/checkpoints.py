"""The ledger's side of a job's saves. The weights are saved all the same if the ledger or a worker is away."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Mapping
from typing import Any

from prefix_ledger.client import arguments
from prefix_ledger.client.checkpoint import DEFAULT_TIMEOUT, BaseCheckpoint
from prefix_ledger.client.protection import Protection
from prefix_ledger.client.run import BaseRun
from prefix_ledger.client.shard import BaseShard
from prefix_ledger.client.sync_async import Steps, offload
from prefix_ledger.client.worker.operations import end_redo
from prefix_ledger.core import errors

_log = logging.getLogger("prefix_ledger")
_NOT_RECORDED = 0  # the number of a checkpoint that the ledger does not have


class Checkpoints:
    """`has_a_gap` says that a step or a save has fallen in an outage, and that no save has been recorded since."""

    def __init__(
        self, run: BaseRun[Any], shard: BaseShard[Any, Any] | None, protection: Protection, required: bool
    ) -> None:
        self._run, self._shard, self._protection, self._required = run, shard, protection, required
        self._patience = DEFAULT_TIMEOUT if required else run._link.link.retry.timeout
        self._saved_version = 0 if run.restored is None else run.restored.weight_version
        self.has_a_gap = False
        self._absent: list[str] = []  # the workers that the last save gave up on
        self._absent_since = 0.0

    def begin(self, weight_version: int, label: str | None, meta: Mapping[str, Any] | None) -> Steps[Any]:
        version, protection = arguments.number("weight_version", weight_version), self._protection
        if version < self._saved_version + (label is None):  # a label tells two saves of one version apart
            raise errors.UsageError(
                f"a checkpoint needs a weight version above {self._saved_version}, which is saved already. The work "
                "since then is safe without one"
            )
        checkpoint = None
        if protection.is_up_to_date:
            checkpoint = yield from protection.attempt(self._prepare(version, label, meta), None)
        if checkpoint is not None and self.has_workers:
            checkpoint = yield from protection.attempt(self._gather(checkpoint), None, seconds=math.inf)
        return checkpoint or self._run._checkpoint_type(self._run._link, _NOT_RECORDED, version, label, meta)

    @property
    def has_workers(self) -> bool:
        return self._shard is None or len(self._run.shards) > 1

    def _lacks_a_worker(self) -> Steps[bool]:
        """A worker that is cut off holds up one save, and no other until the database has heard from it again."""
        heard = yield from offload(self._run._link.queries.heard_within, time.monotonic() - self._absent_since)
        self._absent = [shard for shard in self._absent if shard in self._run.shards and shard not in heard]
        if silent := ", ".join(self._absent):
            _log.warning("run %s saves without the ledger, which has still not heard from %s", self._run.name, silent)
        return bool(silent)

    def _prepare(self, version: int, label: str | None, meta: Mapping[str, Any] | None) -> Steps[Any]:
        run, shard = self._run, self._shard
        if self._absent and (yield from self._lacks_a_worker()):
            return None
        for left_open in (yield from offload(run._link.queries.retained_checkpoints)):
            if left_open.state == "open":
                yield from run._link.send("abort", checkpoint=left_open.checkpoint)
        if shard and run.launch > 1 and not self.has_workers:  # nothing would show that a worker has just asked for one
            yield from shard._writer.do(end_redo.withdraw_emptied, [])
        checkpoint = yield from run._prepare(version, label=label, meta=meta)
        if shard:
            yield from shard._contribute(checkpoint)
        return checkpoint

    def _gather(self, checkpoint: BaseCheckpoint[Any]) -> Steps[Any]:
        """With all its fragments, the next launch can commit the checkpoint if a kill prevents only that."""
        if missing := (yield from checkpoint._wait(self._patience)).missing:
            yield from checkpoint._abort()
            late = f"checkpoint {checkpoint.number} has had nothing from {', '.join(missing)} for {self._patience:g} s"
            if self._required:
                raise errors.MissingFragments(late, {"checkpoint": checkpoint.number, "shards": missing})
            _log.warning("run %s saves without the ledger, because %s", self._run.name, late)
            self._absent, self._absent_since = missing, time.monotonic()
            return None
        return checkpoint

    def end(self, checkpoint: BaseCheckpoint[Any]) -> Steps[None]:
        released = None
        if checkpoint.number != _NOT_RECORDED:
            # `commit` bounds its own waits, and saving a store that is memory may take longer than those.
            released = yield from self._protection.attempt(checkpoint._commit(self._patience), None, seconds=math.inf)
        if released is not None and self.has_a_gap:
            _log.warning("run %s is protected again from weight version %d", self._run.name, checkpoint.weight_version)
        self._saved_version, self.has_a_gap = checkpoint.weight_version, released is None
