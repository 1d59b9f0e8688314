"""Forming the batches that were trained on before a crash, which failures and timing had decided.

verl's own rules still judge each group. If a changed job would choose otherwise, its batch differs and the redo ends.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Collection
from typing import Any

from verl.trainer.ppo.v1.replay_buffer import _accumulate_eviction_metrics
from verl.utils import tensordict_utils

from prefix_ledger import Job
from prefix_ledger.integrations.verl.groups import TRAIN, group_of

_POLL_SECONDS = 0.1


def draw_again(trainer: Any, job: Job, first: int) -> Any:
    """For the synchronous trainer: the prompts of the next recorded batch, or None if there is none that fits.

    It draws as many prompts as that step did, starting with number `first`, and passes over those that were filtered.
    """
    # The trained batch comes first here. A group that failed whole still filled a place in it, and was dropped last.
    names = [name for batch in reversed(job.next_step()) for name in batch.names]
    rows = list(dict.fromkeys(int(group_of(name)) - first for name in names))
    buffer, size = trainer.replay_buffer, trainer.config.data.train_batch_size
    refills = buffer.filter_groups_metric is not None or buffer.sync_refill_failed_groups
    if sorted(rows) != list(range(len(rows))) or len(rows) < size or (len(rows) > size and not refills):
        return None
    return tensordict_utils.index_select_tensor_dict(trainer._next_train_batch(len(rows)), rows[:size])


def sample_again(buffer: Any, job: Job, step: int, size: int) -> tuple[Any, Any] | None:
    """For the asynchronous trainers: what `sample` gave before the crash, or None once the redo is over.

    verl draws and queues prompts as usual, and draws one more for each group that it drops. So repeating the drops also
    brings back the position in the data, and the step that drew each group.
    """
    metrics: dict[str, Any] = {}
    while recorded := job.next_batch():
        groups = set(map(group_of, recorded.names))
        _wait_for(buffer, groups)
        stale, filtered, failed, _ = buffer._terminal_eviction_reasons(step, TRAIN)
        reasons = (stale & groups, filtered & groups, failed & groups, Counter[float]())
        unwanted = groups & (stale | filtered | failed)
        if recorded.outcome == "dropped" and unwanted == groups:
            _, stale_count, _, evictions = buffer._evict_terminal_groups(step, TRAIN, reasons)
            _accumulate_eviction_metrics(metrics, evictions, stale_count)
            buffer.refill_fn(len(groups))
        elif recorded.outcome == "trained" and len(groups) == size and groups <= buffer.finished_keys[TRAIN] - unwanted:
            return buffer._materialize_batch(TRAIN, sorted(groups), buffer.partitions[TRAIN]), metrics
        else:
            job.end_redo(f"verl would no longer have the batch of {recorded.names[0]!r} {recorded.outcome}")
    return None


def _wait_for(buffer: Any, groups: Collection[str]) -> None:
    buffer._sync_metadata_from_transfer_queue()
    while (buffer.pending_keys[TRAIN] | buffer.running_keys[TRAIN]).intersection(groups):
        time.sleep(_POLL_SECONDS)
        buffer._sync_metadata_from_transfer_queue()
