"""Finding the rollout of an Idempotency-Key. A retired name cannot be admitted again, so each use has a number."""

from __future__ import annotations

from collections.abc import Callable

from prefix_ledger import AsyncRollout, errors
from prefix_ledger.gateway.records import Records
from prefix_ledger.gateway.requests import HttpError, Json
from prefix_ledger.gateway.sample import Elsewhere
from prefix_ledger.gateway.shelf import Saved, group_of

_MOST_REMEMBERED = 200_000


def other_body() -> HttpError:
    return HttpError(422, "idempotency_key_reused", "This Idempotency-Key was used with another body or model.")


class Keys:
    def __init__(self, records: Records) -> None:
        self._records = records
        self._next_use: dict[str, int] = {}

    def note_retired(self, name: str) -> None:
        if len(self._next_use) >= _MOST_REMEMBERED:
            self._next_use.clear()
        self._next_use[group_of(name)] = int(name.rpartition(".")[2]) + 1

    async def find(self, key: str, meta: Json, known: Saved | None, is_stale: Callable[[Saved], bool]) -> AsyncRollout:
        """The key's rollout, or a new one with `meta`. One that `is_stale` makes way for a new one."""
        shard = self._records.shard
        use = int(known.name.rpartition(".")[2]) if known else self._next_use.get(key, 0)
        while True:
            name, found = f"{key}.{use}", None
            saved = known if known and known.name == name else None
            try:
                rollout = await shard.rollout(name, saved.meta if saved else meta)
                saved = saved or Saved(name, rollout.meta or {})
            except errors.RolloutRetired:
                use = await self._first_not_retired(key, use)
                continue
            except errors.RolloutExists:
                found = await self._on_another_gateway(name)
                saved = Saved(name, found.trajectory.admit_meta or {})
            if is_stale(saved):
                await self._records.erase({name: found.trajectory.attempt if found else rollout.attempt})
                self.note_retired(name)
                use += 1
            elif saved.meta.get("body") != meta["body"]:
                raise other_body()
            elif found:
                raise found
            else:
                return rollout

    async def _first_not_retired(self, key: str, retired: int) -> int:
        """Uses are retired in order, so doubling and then halving finds it."""

        async def is_retired(use: int) -> bool:
            return await self._records.fate(f"{key}.{use}") == "retired"

        step = 1
        while await is_retired(retired + step):
            retired, step = retired + step, 2 * step
        while step > 1:
            step //= 2
            retired += step * await is_retired(retired + step)
        return retired + 1

    async def _on_another_gateway(self, name: str) -> Elsewhere:
        if (trajectory := await self._records.read(name)) is None:
            raise HttpError(409, "idempotency_key_in_use", "This Idempotency-Key is unfinished on another gateway.")
        return Elsewhere(trajectory)
