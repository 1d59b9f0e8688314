"""verl's trainer while it trains: naming the prompts, forming the same batches again, and retiring them."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

import transfer_queue
from verl.utils import tensordict_utils

from prefix_ledger.integrations.patching import replaced
from prefix_ledger.integrations.verl.launch import Launch, group_of, rollout_name
from prefix_ledger.integrations.verl.saves import Saves

_log = logging.getLogger("prefix_ledger")

_TRAIN = "train"


def _queued() -> dict[str, dict[str, Any]]:
    """The tag of each group that waits to be trained on, by its uid, and of each output, by `uid_session_index`."""
    return dict((transfer_queue.kv_list(_TRAIN) or {}).get(_TRAIN, {}))


class Training:
    """A group's uid is the number of prompts that were drawn before its own, in place of verl's random one."""

    def __init__(self, trainer: Any, launch: Launch, drawn: int) -> None:
        self._trainer, self._launch, self._saves = trainer, launch, Saves(trainer, launch)
        queued = _queued()
        # Stock verl can save groups that were numbered here, and does not save the count.
        groups = (key.partition("_")[0] for key in queued)
        self._drawn = max([drawn, *(int(group) + 1 for group in groups if group.isdigit())])
        self._drawn_in = {group: tag["global_steps"] for group, tag in queued.items() if tag.get("is_prompt")}
        self._only: Collection[str] | None = None
        self._counts: Counter[str] = Counter()

    def fit(self, stock: Callable[[], object]) -> None:
        trainer = self._trainer
        hooks: list[tuple[Any, str, Callable[..., Any]]] = [
            (trainer, "_fetch_one_gen_batch", self._draw),
            (trainer, "_save_checkpoint", lambda stock: self._saves.save(stock, self._drawn)),
            (trainer, "step", self._step),
            (trainer.replay_buffer, "sample", self._sample),
        ]
        if trainer.trainer_mode == "sync":
            hooks.append((trainer, "_add_batch_to_generate", self._begin_batch))
        with ExitStack() as stack:
            for owner, name, hook in hooks:
                stack.enter_context(replaced(owner, name, partial(hook, getattr(owner, name))))
            stock()
        self._launch.dismiss_workers()
        self._saves.commit_if_whole()
        if self._saves.unfinished:
            _log.warning("run %s stays open, because verl's last save has not ended", self._launch.run.name)
        else:
            self._launch.run.finish()

    def dispatch(self, prompts: Any) -> None:
        """verl judges staleness by the step that drew a group, and sets that to the present when it resumes one."""
        step = self._trainer.global_steps
        resumed = {group: self._drawn_in.pop(group) for group in prompts["uid"] if group in self._drawn_in}
        if resumed:
            tags = [{"is_prompt": True, "status": "pending", "global_steps": first} for first in resumed.values()]
            transfer_queue.kv_batch_put(keys=list(resumed), partition_id=_TRAIN, tags=tags)
        self._launch.dispatch(prompts, [resumed.get(group, step) for group in prompts["uid"]], self._only)

    def _draw(self, stock: Callable[[], Any]) -> Any:
        prompts = stock()
        first, self._drawn = self._drawn, self._drawn + len(prompts)
        tensordict_utils.assign_non_tensor_stack(prompts, "uid", [str(each) for each in range(first, self._drawn)])
        return prompts

    def _begin_batch(self, stock: Callable[[], object]) -> None:
        """Failures and timing decide which rollouts make a batch, so the redo asks for just those that did."""
        trainer, first = self._trainer, self._drawn
        size, drawn_then, trained = trainer.config.data.train_batch_size, [first], set[str]()
        for outcome, names in self._launch.run.redo():
            drawn_then += [int(group_of(name)) for name in names]
            if outcome == "trained":
                trained = set(names)
                break
        rows = {int(group_of(name)) - first for name in trained}
        if not rows or min(rows) < 0:
            stock()
            return
        prompts = trainer._next_train_batch(max(size, max(drawn_then) + 1 - first))
        failed = [row for row in range(len(prompts)) if row not in rows][: size - len(rows)]
        with replaced(self, "_only", trained):
            trainer._submit_batch_to_rollout(tensordict_utils.index_select_tensor_dict(prompts, [*rows, *failed]))

    def _sample(self, stock: Callable[..., Any], *, partition_id: str, **options: Any) -> Any:
        if partition_id != _TRAIN:
            return stock(partition_id=partition_id, **options)
        try:
            batch, metrics = stock(partition_id=partition_id, **options)
        finally:
            self._counts += self._launch.report()
        if self._trainer.trainer_mode == "sync":
            # verl's order is that in which the rollouts ended, and it decides the mini-batches.
            batch.reorder(sorted(range(len(batch)), key=lambda row: [int(part) for part in batch.keys[row].split("_")]))
        return batch, metrics

    def _step(self, stock: Callable[..., Any], metrics: dict[str, Any], timings: Any) -> Any:
        """It ends before the step's weights are saved or generate anything."""
        batch, run, queued = stock(metrics, timings), self._launch.run, _queued()
        metrics.update({f"ledger/{name}": self._counts.pop(name, 0) for name in ("reused_tokens", "generated_tokens")})
        learned = {rollout_name(*key.rsplit("_", 2)[:2]) for key in batch.keys}
        live = run.live()
        if dropped := [name for name in live if name not in learned and self._is_over(group_of(name), queued)]:
            run.retire(dropped, "dropped")
        run.retire([name for name in live if name in learned])
        self._saves.commit_if_whole()
        return batch

    def _is_over(self, group: str, queued: Collection[str]) -> bool:
        """After a restart, the ledger also has groups that are yet to be drawn again."""
        return group not in queued and not (group.isdigit() and int(group) >= self._drawn)
