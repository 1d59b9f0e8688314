"""Checking a job's weights against the sketches that earlier launches recorded."""

from __future__ import annotations

from typing import Any

from prefix_ledger.client import sketch
from prefix_ledger.client.link import RunLink
from prefix_ledger.client.restore.launch_notes import Notes
from prefix_ledger.client.restore.redo import StoredBatch
from prefix_ledger.postgres.queries.redo import SET_ASIDE


class WeightWatch:
    """`loaded` is the sketch of the weights as they were when the job opened. Sketches here are as they are stored."""

    def __init__(self, weights: sketch.Weights, max_drift: float) -> None:
        self._weights, self.max_drift = weights, max_drift
        self.loaded = self._whole_sketch()
        self._own_origin = self._older_origin = self.sketch()
        self._saved_at = 0

    def sketch(self) -> str:
        return sketch.encode(sketch.local_sketch(self._weights))

    def _whole_sketch(self) -> str:
        """Frozen parameters cannot drift, but a restart can load other ones."""
        return sketch.encode(sketch.local_sketch_with_frozen(self._weights))

    def are_loaded(self, recorded: str) -> bool:
        return sketch.same_weights(sketch.decode(self.loaded), sketch.decode(recorded))

    def note_restored(self, run: RunLink, checkpoint: int) -> None:
        self._saved_at, evidence = run.redo_queries.preparation(checkpoint)
        self._older_origin = (evidence or {}).get("origin", self._own_origin)

    def _origin(self, batch: StoredBatch) -> str:
        """Weights that were saved in mid-redo carry the rounding of the steps before, so those count as movement."""
        return self._older_origin if batch.position < self._saved_at else self._own_origin

    def drift(self, now: str, batch: StoredBatch) -> float:
        return sketch.drift(*map(sketch.decode, (now, batch.evidence["sketch"], self._origin(batch))))

    def at_a_checkpoint(self, upcoming: StoredBatch | None) -> dict[str, Any]:
        return {"sketch": self._whole_sketch()} | ({} if upcoming is None else {"origin": self._origin(upcoming)})


def checkpoints_of_weights(run: RunLink) -> list[Any]:
    """The retained ones, less any that only holds work which was set aside. Nobody has saved weights for that."""
    return [row for row in run.queries.retained_checkpoints() if row.label != SET_ASIDE]


def recorded_for(run: RunLink, checkpoint: int | None) -> tuple[str | None, str | None]:
    """The sketches of what this checkpoint saved, and of what the last launch loaded if it began there."""
    evidence = None if checkpoint is None else run.redo_queries.preparation(checkpoint).evidence
    last = run.queries.launches(metas_from=run.launch)[-1]
    return (evidence or {}).get("sketch"), Notes.of(last.meta).weights if last.checkpoint == checkpoint else None
