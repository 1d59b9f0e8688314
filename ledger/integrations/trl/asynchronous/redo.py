"""What the ledger has of an earlier launch: its steps, to be learned again, and the samples that were still queued."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from typing import Any

from datasets import Dataset
from trl.trainer.async_grpo_trainer import RolloutSample, TreeRow

from prefix_ledger import Job, errors
from prefix_ledger.integrations.trl.asynchronous.intake import Intake
from prefix_ledger.integrations.trl.asynchronous.records import Go, Scored, Stored, Versions, prompt_of
from prefix_ledger.integrations.trl.asynchronous.steps import Progress, Step
from prefix_ledger.integrations.trl.fingerprint import functions_of
from prefix_ledger.layer.identity import digest, surroundings

_STEP = "step-"  # begins the name of a rollout that only holds the record of a step
_SCORED_AGAIN = "its group is scored again"
# A rollout that a change of fingerprint has opened again is not complete, which is a UsageError to read.
_UNREADABLE = (errors.PayloadError, errors.UsageError, errors.UnknownRollout)


def record(job: Job, number: int, step: Step) -> str:
    """Gives the name to retire with the step's rollouts. An earlier launch may have recorded another such step."""
    rollout = job.rollout(f"{_STEP}{number}.{job.run.launch}")
    rollout.once("step", lambda: asdict(step))
    rollout.complete()
    return rollout.name


class Redo:
    """TRL counts its groups from the prompt `first`."""

    def __init__(self, trainer: Any, job: Job, first: int, versions: Versions) -> None:
        self._trainer, self._job, self._first, self._versions = trainer, job, first, versions
        self._lengths: list[int] = []  # of each rollout that was read
        self._surroundings = surroundings(functions_of(trainer)["reward function"])

    def _read(self, names: Iterable[str]) -> dict[str, Stored]:
        """It leaves out those that cannot be used, and in an outage all."""
        data, found = self._trainer.train_dataset, {}
        for trajectory in self._job.attempt(lambda: self._job.run.read(names), []):
            stored, prompt = Stored.read(trajectory), prompt_of(trajectory.name)
            if not (stored and stored.surroundings.items() <= self._surroundings.items()):
                continue
            if not isinstance(data, Dataset) or stored.row == digest(data[prompt % len(data)]):
                found[trajectory.name] = stored
                self._lengths += [sum(len(each["input_ids"]) for each in stored.samples)] * bool(stored.samples)
        return found

    def next_step(self, shape: list[int]) -> tuple[str, Step, list[list[TreeRow]]] | None:
        """The next recorded step's name, record and micro-batches, or None once there is none that can be repeated."""
        job = self._job
        while (batch := job.next_batch()) and batch.outcome == "dropped":
            job.retire(batch.names, "dropped")
        if batch is None:
            return None
        try:
            names = [name for name in batch.names if name.startswith(_STEP)]
            for trajectory in job.attempt(lambda: job.run.read(names), []):
                step = Step(**trajectory.results["step"])
                if step.shape != shape:
                    job.end_redo("the token budget, the accumulation or the number of processes has changed")
                    return None
                wanted = {name for rows in step.batches for row in rows for name, _ in row}
                if (stored := self._read(wanted)).keys() == wanted:
                    return trajectory.name, step, [[self._row(row, stored) for row in rows] for rows in step.batches]
            job.end_redo("a row of data or what a reward reads has changed, or a step's samples are not all stored")
        except _UNREADABLE:
            job.end_redo("a step's samples are damaged, or were made with other rewards or settings of generation")
        return None

    def _row(self, places: list[tuple[str, int]], stored: dict[str, Stored]) -> TreeRow:
        row = TreeRow()
        for name, index in places:
            row.add({**stored[name].samples[index], "group_id": prompt_of(name) - self._first})
        return row

    def catch_up(self, intake: Intake, progress: Progress) -> Go:
        """Queues the groups that were scored, and leaves the others for the loop to continue."""
        job, groups, queued_tokens = self._job, defaultdict(list), 0
        live: list[str] = job.attempt(job.run.live, [])
        complete = set(job.attempt(job.run.completed, list[str]()))
        dropped, taken = [name for name in live if name.startswith(_STEP)], progress.begun | progress.counted
        for name in live:
            if not name.startswith(_STEP):
                groups[prompt_of(name)].append(name)
        for prompt, names in sorted(groups.items()):
            is_begun, scored = prompt < self._first or prompt in taken, [name for name in names if name in complete]
            is_whole = len(scored) == (len(names) if is_begun else self._trainer.args.num_generations)
            try:
                stored = self._read(scored) if scored else {}
            except _UNREADABLE:
                stored = {}
            # The ledger cannot tell which weights made a rollout whose turns it does not have.
            is_lost = any(each.newest > self._trainer.state.global_step for each in stored.values())
            if is_whole and len(stored) == len(scored) and not is_lost:
                items = self._requeue(intake, prompt, stored, progress, is_begun)
                dropped += names * (is_begun and not items)
                queued_tokens += sum(len(each.input_ids) for each in items)
                taken.add(prompt)
            elif is_begun:  # its advantages cannot be computed again without the rollouts that have been learned from
                dropped += names
            elif scored:
                job.attempt(partial(job.run.supersede, scored, carry=not is_lost, reason=_SCORED_AGAIN), None)
        job.retire(dropped, "dropped")
        return Go(taken, queued_tokens, sum(self._lengths) / max(len(self._lengths), 1), job.protected)

    def _requeue(
        self, intake: Intake, prompt: int, stored: dict[str, Stored], progress: Progress, is_begun: bool
    ) -> list[Any]:
        left = {
            name: [index for index in range(len(each.samples)) if index not in progress.partly.get(name, ())]
            for name, each in stored.items()
        }
        group, version_of = prompt - self._first, self._versions.version_of
        samples = [
            RolloutSample(**stored[name].samples[index], model_version=version_of(stored[name].oldest), group_id=group)
            for name, indices in left.items()
            for index in indices
        ]
        reused = {
            "reused_tokens": sum(int(each.completion_mask.sum()) for each in samples),
            "reused_rollouts": len(left),
        }
        if samples or not is_begun:
            intake.requeue(Scored(left, reused, True), samples or [group])
        return samples
