"""One short row for every rollout of a run: what became of it, and how long it was."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from prefix_ledger.core.events import Event
from prefix_ledger.core.once_format import result_name
from prefix_ledger.core.state import Rollout, RunState

COLUMNS = ("name", "shard", "state", "tokens", "calls", "restarts")
_ROLLED_BACK = "rolled back"


class _Standing(NamedTuple):
    shard: str
    state: str
    tokens: int
    calls: int


def _standing(rollout: Rollout, state: str) -> _Standing:
    calls = [call for name, call in rollout.calls.items() if rollout.find_call(name) and result_name(name) is None]
    return _Standing(rollout.shard, state, sum(call.tokens for call in calls), len(calls))


class RolloutList:
    """Sees each event just before it is applied, since the state forgets a rollout that is no longer live."""

    def __init__(self) -> None:
        self._last: dict[str, _Standing | None] = {}  # in the order of admission
        # A rollback can undo a retirement, and a later restore can make it count again.
        self._retirements: dict[str, list[tuple[int, _Standing]]] = {}
        self._restarts: Counter[str] = Counter()

    def see(self, event: Event, state: RunState) -> None:
        command = event.command
        match event.type:
            case "admit":
                self._last.setdefault(command["rollout"], None)
            case "retire":
                retired = _standing(state.rollouts[command["rollout"]], command["outcome"])
                self._retirements.setdefault(command["rollout"], []).append((event.position, retired))
                self._last[command["rollout"]] = retired._replace(state=_ROLLED_BACK)
            case "withdraw":
                self._note([state.rollouts[command["rollout"]]], "withdrawn")
            case "finish":
                self._note(state.rollouts.values(), "left at the finish")
            case "restore":
                self._note(state.rollouts.values(), _ROLLED_BACK)
                self._interrupt(state.rollouts.values())
            case "join" if event.answer["incarnation"] > 1:
                self._interrupt(state.homes[command["shard"]].values())

    def _note(self, rollouts: Iterable[Rollout], unless_it_comes_back: str) -> None:
        self._last.update((each.rollout, _standing(each, unless_it_comes_back)) for each in rollouts)

    def _interrupt(self, rollouts: Iterable[Rollout]) -> None:
        self._restarts.update(each.rollout for each in rollouts if each.completed is None)

    def rows(self, state: RunState) -> Iterator[tuple[str | int, ...]]:
        """With the fields of `COLUMNS`."""
        for name, last in self._last.items():
            if live := state.rollouts.get(name):
                last = _standing(live, "under way" if live.completed is None else "complete")
            else:
                last = next((each for at, each in self._retirements.get(name, ()) if state.in_lineage(at)), last)
            if last is not None:
                yield (name, *last, self._restarts[name])
