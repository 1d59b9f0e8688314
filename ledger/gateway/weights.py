"""A trainer's weight version, and whether it is rebuilding the weights that made the later answers.

After going forward, it rebuilds them only by learning from the same answers. It has *departed* if under some version it
asks for a new answer, or leaves out one that it had. The answers of later versions are then those of other weights.
"""

from __future__ import annotations

from collections.abc import Iterable

from prefix_ledger.gateway.records import Records, numbers_in
from prefix_ledger.gateway.requests import HttpError
from prefix_ledger.gateway.shelf import Saved, Shelf

# Both markers go on with <launch>.<version>, so every gateway of the run reads them, also after its own restart.
_WEIGHTS, _DEPARTED = "weights.", "departed."


class Weights:
    """`last_told` is the newest version that a trainer has sent, in this launch or else in the last that had one."""

    def __init__(self, records: Records, shelf: Shelf, live: Iterable[str]) -> None:
        self._records, self._shelf, launch = records, shelf, records.run.launch
        self._markers = [name for name in live if name.startswith((_WEIGHTS, _DEPARTED))]
        told = max((numbers_in(name) for name in self._markers if name.startswith(_WEIGHTS)), default=None)
        self.last_told = None if told is None else told[1]
        self.version, self.has_trainer = (told[1], True) if told and told[0] == launch else (0, False)
        self._departed_at: int | None = None
        self._before: int | None = None  # the version before this one
        self._is_redoing = records.run.went_forward
        records.worker.keep_complete_rollouts(not self.has_trainer)  # a key then has its first answer again

    async def load(self) -> None:
        """Once the shelf is filled."""
        launch = self._records.run.launch
        await self._records.retire([name for name in self._markers if numbers_in(name)[0] < launch], "dropped")
        await self._end_redo_if_departed(self._markers, self.version)

    def came_forward(self, saved: Saved) -> bool:
        return saved.is_unclaimed and saved.launch < self._records.run.launch

    async def note_departure(self) -> None:
        if self._is_redoing and self.has_trainer and self._departed_at is None:
            await self._records.mark(f"{_DEPARTED}{self._records.run.launch}.{self.version}")
            self._departed_at = self.version

    async def hear_from_other_gateways(self) -> None:
        """One that is told of the new weights later than this one finds only then what was left out on it."""
        if self._is_redoing and self._before is not None and len(self._records.run.shards) > 1:
            marker = f"{_DEPARTED}{self._records.run.launch}.{self._before}"
            if await self._records.fate(marker) == "live":
                await self._end_redo_if_departed([marker], self.version)

    async def set(self, version: int) -> None:
        records, launch = self._records, self._records.run.launch
        if version < self.version:
            message = f"The weights are at version {self.version}. To go back, use /ledger/restart."
            raise HttpError(409, "weights_regressed", message)
        is_step = self.has_trainer and version > self.version
        if is_step and self._is_redoing:
            passed = (each for each in self._shelf if self.version <= each.version < version)
            if any(each.was_delivered and self.came_forward(each) for each in passed):
                await self.note_departure()
            own = [] if self._departed_at is None else [f"{_DEPARTED}{launch}.{self._departed_at}"]
            await self._end_redo_if_departed([*own, *await records.worker.attempt(records.run.live, [])], version)
        await records.mark(f"{_WEIGHTS}{launch}.{version}")
        if is_step:
            await records.retire([f"{_WEIGHTS}{launch}.{self.version}"], "dropped")
            self._before = self.version
        self.version, self.last_told, self.has_trainer = version, version, True
        records.worker.keep_complete_rollouts(False)

    async def _end_redo_if_departed(self, names: Iterable[str], version: int) -> None:
        departures = (numbers_in(name) for name in names if name.startswith(_DEPARTED))
        rebuilt = min((at for launch, at in departures if launch == self._records.run.launch), default=version)
        if rebuilt >= version or not self._is_redoing:
            return
        self._is_redoing = False
        left = [each for each in self._shelf if self.came_forward(each)]
        if any(each.version > rebuilt for each in left):
            # One that began earlier goes too, since it may have tokens of the later weights.
            for each in left:
                self._shelf.take(each.name)
            await self._records.erase({each.name: each.attempt for each in left})
            reason = "the trainer has asked for other answers than before"
            await self._records.worker.attempt(lambda: self._records.run.end_redo(rebuilt, reason), None)
