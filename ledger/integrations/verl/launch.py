"""One launch of the run, as the trainer sees it. Each of verl's agent-loop workers is a shard."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from typing import Any

import ray
from verl.utils import tensordict_utils

from prefix_ledger import Checkpoint, Ledger, Run
from prefix_ledger.errors import CheckpointUnavailable
from prefix_ledger.gc.background import collecting
from prefix_ledger.integrations.digests import digest
from prefix_ledger.integrations.housekeeping import run_name_for
from prefix_ledger.integrations.verl.fingerprint import learning
from prefix_ledger.integrations.verl.settings import Settings

_log = logging.getLogger("prefix_ledger")


def rollout_name(group: str, session: int | str) -> str:
    return f"{group}.{session}"


def group_of(name: str) -> str:
    return name.rpartition(".")[0]


@dataclass(frozen=True)
class Invitation:
    """What a worker needs to join."""

    url: str | None = field(repr=False)
    run: str
    launch: int
    slice_tokens: int
    learning: str  # a digest of the fingerprint
    loaded_version: int


class Launch:
    def __init__(self, run: Run, workers: dict[str, Any]) -> None:
        self.run, self._workers = run, workers
        self._homes = {group_of(name): shard for shard in workers for name in run.live(shard)}
        self._turns = cycle(workers)

    def dispatch(self, prompts: Any, steps: list[int], only: Collection[str] | None) -> None:
        """A group that the ledger has goes to its own worker. `steps` says which step drew each prompt."""
        parts: dict[tuple[str, int], list[int]] = {}
        for row, (group, step) in enumerate(zip(prompts["uid"], steps, strict=True)):
            parts.setdefault((self._homes.get(group) or next(self._turns), step), []).append(row)
        sent = []
        for (shard, step), rows in parts.items():
            part = tensordict_utils.index_select_tensor_dict(prompts, rows)
            tensordict_utils.assign_non_tensor_data(part, "global_steps", step)
            sent.append(self._workers[shard].generate.remote(part, only))
        ray.get(sent)

    def report(self) -> Counter[str]:
        """The workers' counts. It raises the ledger's error if any worker has met one."""
        return sum(ray.get([worker.report.remote() for worker in self._workers.values()]), Counter())

    def prepare(self, step: int, label: str) -> Checkpoint:
        """With all its fragments, so that the next launch can commit it if a kill prevents only that."""
        checkpoint = self.run.prepare(step, label=label)
        ray.get([worker.contribute.remote(checkpoint.number) for worker in self._workers.values()])
        return checkpoint

    def dismiss_workers(self) -> None:
        ray.get([worker.leave.remote() for worker in self._workers.values()])


@contextmanager
def open_launch(trainer: Any, workers: list[Any], settings: Settings, label: str) -> Iterator[Launch]:
    """`label` is that of the weights which the trainer has loaded."""
    name = settings.run or run_name_for(trainer.config.trainer.default_local_dir, "verl")
    shards = {f"worker-{index}": worker for index, worker in enumerate(workers)}
    fingerprint, step = learning(trainer), trainer.global_steps
    with Ledger.connect(settings.url) as ledger:
        start = partial(
            ledger.start_or_restore,
            name,
            list(shards),
            settings.store,
            redo=True,
            fingerprint=fingerprint,
            keep_for=settings.keep_for,
        )
        try:
            run = start(label=label)
        except CheckpointUnavailable:
            _log.warning("run %s holds no checkpoint %s, so nothing stored is reused", name, label)
            run = start(from_scratch=True)
        if trainer.trainer_mode != "sync" and any(outcome == "trained" for outcome, _ in run.redo()):
            # Keeping just the rollouts that ended before the newer weights came would favour the short ones.
            _log.warning("run %s forms its batches by timing, so it cannot rebuild weights after step %d", name, step)
            run = start(label=label, forward=False)
        invitation = Invitation(settings.url, name, run.launch, settings.slice_tokens, digest(fingerprint), step)
        ray.get([worker.join.remote(invitation, shard) for shard, worker in shards.items()])
        launch = Launch(run, shards)
        if run.restored is None:
            launch.prepare(step, label).commit()
        with collecting(settings.url, name):
            yield launch
