"""The life of a synchronous trainer's batches: each is retired before the next is generated."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from prefix_ledger.integrations.trl import fingerprint
from prefix_ledger.integrations.trl.base_hooks import BaseHooks
from prefix_ledger.integrations.trl.batch import ASIDE, Batch
from prefix_ledger.integrations.trl.ranks import Ranks, from_all


class BatchHooks(BaseHooks):
    def __init__(self, trainer: Any, ranks: Ranks, learning: dict[str, Any]) -> None:
        super().__init__(trainer, ranks, learning)
        self._unretired: list[str] = []  # this process's rollouts that are still being learned from
        # Any other change shows in a batch's prompts or in the weights, or makes a reward function be called again.
        self._fingerprint = learning if ranks.is_of_format_2 else fingerprint.of_stored_tables(trainer)

    def _open(self) -> None:
        self._worker = self._ranks.open_with_a_shard_each(self._fingerprint)
        self._worker.rollouts(self._unretired)  # a new run has not heard of the batch that its checkpoint holds

    def _retire(self) -> None:
        """The weights have learned all that they will from the last batch."""
        self._require_open()
        names, self._unretired = self._unretired, []
        aside = [name for name in names if name.endswith(ASIDE)]
        self._ranks.retire([name for name in names if not name.endswith(ASIDE)], aside, self._trainer.state.global_step)

    def _new_batch(self, number: object, rows: Sequence[Any]) -> Batch:
        return Batch(self._trainer, self._worker, number, rows, self._learning)

    def _note_batches(self, batches: list[Batch]) -> None:
        self._unretired += [name for batch in batches for name in batch.completed]
        every = from_all((sum((batch.counts for batch in batches), Counter[str]()), self._worker.protected))
        counts = sum((own for own, _ in every), Counter[str]())
        has_caught_up = not all(batch.replayed for batch in batches)
        self._note(counts, all(protected for _, protected in every), has_caught_up=has_caught_up)
