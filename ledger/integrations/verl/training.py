"""verl's trainer while it trains: naming the prompts, and telling the ledger what became of each rollout."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from typing import Any

import ray
import transfer_queue
from verl.utils import tensordict_utils

from prefix_ledger import Job
from prefix_ledger.integrations.patching import replaced
from prefix_ledger.integrations.verl import redo, saves
from prefix_ledger.integrations.verl.groups import TRAIN, group_of, queued, rollouts_of


def _place(key: str) -> tuple[int, str, int, int]:
    """Orders outputs by uid and sample. A group from a checkpoint of stock verl has a uid that is not a number."""
    group, session, index = key.split("_")
    return len(group), group, int(session), int(index)


class Training:
    """`drawn` is how many prompts had been drawn when the loaded weights were saved."""

    def __init__(self, trainer: Any, job: Job, workers: list[Any], drawn: int) -> None:
        self._trainer, self._job, self._workers = trainer, job, workers
        self._turns = cycle(range(len(workers)))
        self._is_synchronous = trainer.trainer_mode == "sync"
        restored = queued()
        # Stock verl can save groups that were numbered here, and does not save the count.
        groups = (key.partition("_")[0] for key in restored)
        self._drawn = max([drawn, *(int(group) + 1 for group in groups if group.isdigit())])
        self._drawn_in = {group: tag["global_steps"] for group, tag in restored.items() if tag.get("is_prompt")}
        self._sampled: set[str] = set()
        self._counts: Counter[str] = Counter()

    def fit(self, stock: Callable[[], object]) -> None:
        trainer, buffer = self._trainer, self._trainer.replay_buffer
        hooks: list[tuple[Any, str, Callable[..., Any]]] = [
            (trainer, "_fetch_one_gen_batch", self._draw),
            (trainer, "_save_checkpoint", lambda stock: saves.save(trainer, self._job, self._drawn, stock)),
            (trainer, "step", self._step),
            (trainer, "_step_once", self._update),
            (buffer, "sample", self._sample),
            (buffer, "_clear_groups", self._drop),
        ]
        if self._is_synchronous:
            hooks.append((trainer, "_add_batch_to_generate", self._begin_batch))
        else:
            hooks.append((buffer, "wait_for_sampleable", self._wait))
            hooks.append((buffer, "get_sampleable_count", self._count_sampleable))
        with ExitStack() as stack:
            for owner, name, hook in hooks:
                stack.enter_context(replaced(owner, name, partial(hook, getattr(owner, name))))
            stock()

    def dispatch(self, prompts: Any) -> None:
        """verl judges staleness by the step that drew a group, and sets that to the present when it resumes one."""
        step = self._trainer.global_steps
        resumed = {group: self._drawn_in.pop(group) for group in prompts["uid"] if group in self._drawn_in}
        if resumed:
            tags = [{"is_prompt": True, "status": "pending", "global_steps": first} for first in resumed.values()]
            transfer_queue.kv_batch_put(keys=list(resumed), partition_id=TRAIN, tags=tags)
        shares: dict[tuple[int, int], list[int]] = {}
        for row, group in enumerate(prompts["uid"]):
            shares.setdefault((next(self._turns), resumed.get(group, step)), []).append(row)
        parts: list[list[Any]] = [[] for _ in self._workers]
        for (worker, drawn_in), rows in shares.items():
            parts[worker].append(part := tensordict_utils.index_select_tensor_dict(prompts, rows))
            tensordict_utils.assign_non_tensor_data(part, "global_steps", drawn_in)
        # Every step begins with new prompts, so this is also how each worker hears of the newest weights.
        ray.get([worker.generate.remote(part, step - 1) for worker, part in zip(self._workers, parts, strict=True)])

    def _draw(self, stock: Callable[[], Any]) -> Any:
        prompts = stock()
        first, self._drawn = self._drawn, self._drawn + len(prompts)
        tensordict_utils.assign_non_tensor_stack(prompts, "uid", [str(each) for each in range(first, self._drawn)])
        return prompts

    def _begin_batch(self, stock: Callable[[], object]) -> None:
        if (prompts := redo.draw_again(self._trainer, self._job, self._drawn)) is None:
            stock()
        else:
            self._trainer._submit_batch_to_rollout(prompts)

    def _wait(self, stock: Callable[..., Any], step: int, partition: str, count: int) -> Any:
        """`separate_async` lends its GPUs to generation until enough groups have ended. In the redo, none would."""
        return (set(), {}) if partition == TRAIN and self._job.next_batch() else stock(step, partition, count)

    def _count_sampleable(self, stock: Callable[..., Any], step: int, partition: str) -> Any:
        return self._trainer.config.data.train_batch_size if self._job.next_batch() else stock(step, partition)

    def _sample(self, stock: Callable[..., Any], *, global_steps: int, partition_id: str, batch_size: int) -> Any:
        live = partial(stock, global_steps=global_steps, partition_id=partition_id, batch_size=batch_size)
        if partition_id != TRAIN:
            return live()
        again = partial(redo.sample_again, self._trainer.replay_buffer, self._job, global_steps, batch_size)
        try:
            batch, metrics = live() if self._is_synchronous else again() or live()
        finally:
            self._hear_the_workers()
        # verl's order is that in which the rollouts ended, and it decides the mini-batches.
        batch.reorder(sorted(range(len(batch)), key=lambda row: _place(batch.keys[row])))
        self._sampled = rollouts_of(batch.keys)
        return batch, metrics

    def _drop(self, stock: Callable[..., object], partition: str, groups: set[str]) -> None:
        """It is recorded before verl draws other prompts in their place, so that a redo draws them in the same step."""
        self._hear_the_workers()
        names = {*self._live(), *rollouts_of(self._trainer.replay_buffer.partitions[partition])}
        self._job.retire(sorted(name for name in names if group_of(name) in groups), "dropped")
        stock(partition, groups)

    def _update(self, stock: Callable[..., Any], *args: Any) -> Any:
        """One batch, of which `separate_async` has several in a step. Its weights are not yet saved or generating."""
        trainer, batch, waiting = self._trainer, stock(*args), queued()
        over = [name for name in self._live() if self._is_over(group_of(name), waiting)]
        if failed := [name for name in over if name not in self._sampled]:
            self._job.retire(failed, "dropped")
        ends_the_step = trainer.local_trigger_step + 1 == trainer.parameter_sync_step
        self._job.retire(sorted(self._sampled), weight_version=trainer.global_steps - (0 if ends_the_step else 1))
        return batch

    def _step(self, stock: Callable[..., Any], metrics: dict[str, Any], timings: Any) -> Any:
        batch, own = stock(metrics, timings), self._job.metrics()
        own["protected"] *= not self._counts["unprotected"]
        own |= {name: self._counts[name] for name in ("reused_tokens", "generated_tokens")}
        metrics.update({f"ledger/{name}": value for name, value in own.items()})
        self._counts.clear()
        return batch

    def _hear_the_workers(self) -> None:
        """Raises the ledger's error if any has met one, which verl has taken for the failure of a rollout."""
        self._counts += sum(ray.get([worker.report.remote() for worker in self._workers]), Counter())

    def _live(self) -> list[str]:
        return self._job.attempt(self._job.run.live, [])

    def _is_over(self, group: str, waiting: Collection[str]) -> bool:
        """After a restart, the ledger also has groups that are yet to be drawn again."""
        return group not in waiting and not (group.isdigit() and int(group) >= self._drawn)
