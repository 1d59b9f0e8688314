"""The rule, worked out a second way: by listing what calls, checkpoints and the redo log hold.

The ledger itself reasons about positions and never makes these lists, so a mistake in one shows against the other.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from prefix_ledger.core.commands import Command
from prefix_ledger.core.events import Event
from prefix_ledger.core.state import RunState

Calls = dict[str, tuple[str, ...]]


@dataclass(slots=True)
class Tally:
    keys: int = 0
    bytes: int = 0

    def add(self, size: int, sign: int = 1) -> None:
        self.keys += sign
        self.bytes += sign * size


class _Origin(NamedTuple):
    """Where a call's payload came from."""

    position: int
    weight_version: int
    has_tokens: bool


@dataclass(slots=True)
class Saved:
    """What a retained checkpoint holds."""

    weight_version: int
    awaited: set[str]
    retired: list[str]  # the redo log at its prepare, which its commit trims
    rollouts: dict[str, Calls] = field(default_factory=dict)
    states: list[str] = field(default_factory=list)

    def held(self) -> Iterator[str]:
        return chain(self.states, _keys_of(self.rollouts))


def _keys_of(rollouts: dict[str, Calls]) -> Iterator[str]:
    return (key for calls in rollouts.values() for keys in calls.values() for key in keys)


class Custody:
    """Sees each event just before it is applied. Of the state, it reads only where rollouts live."""

    def __init__(self) -> None:
        self.live: dict[str, Calls] = {}
        self.saved: dict[int, Saved] = {}
        self.redo_log: dict[str, Calls] = {}
        self.holders: dict[str, int] = {}  # of each protected key
        self.protected = Tally()
        self.collectable = Tally()
        self.condemned = Tally()  # and not yet deleted; orphans have no known size, and are left out
        self._has_redo_log = False
        self._open: int | None = None
        self._sizes: dict[str, int] = {}
        self._origins: dict[str, _Origin] = {}  # only in a run with a redo log
        self._went_forward_at = 0  # or 0, if this launch did not
        self._condemned_sizes: dict[str, int] = {}

    def see(self, event: Event, state: RunState) -> None:
        if not event.answer["ok"]:
            return
        command, answer = event.command, event.answer
        if "rollout" in command:
            self._see_on_rollout(command)
            if self._has_redo_log and "key" in command:
                self._origins[command["key"]] = _Origin(
                    event.position, command["weight_version"], command["tokens"] > 0
                )
            return
        match command["op"]:
            case "start":
                self._has_redo_log = bool(command.get("redo"))
            case "prepare":
                self._open = answer["checkpoint"]
                self.saved[answer["checkpoint"]] = Saved(command["weight_version"], set(self.live), list(self.redo_log))
            case "fragment":
                for rollout in state.homes[command["shard"]]:
                    self._capture(rollout)
                if "state" in command:
                    self.saved[command["checkpoint"]].states.append(self._record(command["state"]))
            case "commit":
                self._open = None
                self._trim_redo_log(self.saved[command["checkpoint"]].retired)
                for number in answer["released"]:
                    self._give_up(number)
            case "abort" | "release":
                self._give_up(command["checkpoint"])
            case "restore" | "finish":
                if self._open is not None:
                    self._give_up(self._open)
                self._went_forward_at = event.position if answer.get("forward") else 0
                if answer.get("forward"):
                    self.live, self.redo_log = self.live | self.redo_log, {}
                else:
                    self._replace_rollouts(answer.get("checkpoint"))
            case "end_redo":
                for rollout, calls in answer["forgotten"].items():
                    self._forget(self.live[rollout], calls)
            case "condemn":
                for key in answer["condemned"]:
                    if key in self._sizes and key not in self.holders:
                        size = self._condemned_sizes[key] = self._sizes.pop(key)
                        self._origins.pop(key, None)
                        self.collectable.add(size, -1)
                        self.condemned.add(size)
            case "deleted":
                for key in self._condemned_sizes.keys() & command["keys"]:
                    self.condemned.add(self._condemned_sizes.pop(key), -1)

    def holders_of(self, key: str) -> list[str]:
        """In words. It searches, so it is for telling of a fault."""
        lists = {"a live call": _keys_of(self.live), "the redo log": _keys_of(self.redo_log)}
        lists |= {f"checkpoint {number}": saved.held() for number, saved in self.saved.items()}
        return [holder for holder, keys in lists.items() if key in keys]

    def left_behind_by(self, end_redo: Command) -> dict[str, list[str]]:
        """The calls that this command must forget, by rollout."""
        span = end_redo.get("unversioned")

        def is_later(origin: _Origin) -> bool:
            if (
                span
                and origin.has_tokens
                and origin.weight_version <= span["up_to"]
                and origin.position > span["after"]
            ):
                return True
            return bool(origin.weight_version > end_redo["weight_version"])

        later = {
            key for key, origin in self._origins.items() if origin.position < self._went_forward_at and is_later(origin)
        }
        return {
            rollout: names
            for rollout, calls in self.live.items()
            if (names := sorted(name for name, keys in calls.items() if not later.isdisjoint(keys)))
        }

    def _see_on_rollout(self, command: Command) -> None:
        op, rollout = command["op"], command["rollout"]
        calls = self.live.setdefault(rollout, {})
        if op == "cut":
            calls[command["call"]] = (*calls.get(command["call"], ()), self._record(command))
        elif op in ("begin", "seal"):
            self._drop(calls.pop(command["call"], ()))
            if op == "seal":
                calls[command["call"]] = (self._record(command),)
        elif op == "complete":
            self._forget(calls, calls.keys() - command["calls"])
        elif op == "supersede" and not command["carry"]:
            self._forget(calls, list(calls))
        elif op == "withdraw":
            self._forget(self.live.pop(rollout), list(calls))
        elif op == "retire":
            self._capture(rollout)
            del self.live[rollout]
            if self._has_redo_log:
                self.redo_log[rollout] = calls
            else:
                self._forget(calls, list(calls))

    def _record(self, payload: Command) -> str:
        key: str = payload["key"]
        size = self._sizes[key] = payload.get("bytes", 0)
        self.holders[key] = self.holders.get(key, 0) + 1
        self.protected.add(size)
        return key

    def _hold(self, keys: Iterable[str]) -> None:
        for key in keys:
            self.holders[key] += 1

    def _drop(self, keys: Iterable[str]) -> None:
        holders = self.holders
        for key in keys:
            holders[key] -= 1
            if not holders[key]:
                del holders[key]
                self.protected.add(self._sizes[key], -1)
                self.collectable.add(self._sizes[key])

    def _forget(self, calls: Calls, names: Iterable[str]) -> None:
        for name in names:
            self._drop(calls.pop(name))

    def _capture(self, rollout: str) -> None:
        if self._open is not None and rollout in (saved := self.saved[self._open]).awaited:
            saved.awaited.remove(rollout)
            calls = self.live[rollout]
            ends = filter(None, (self._origins.get(keys[-1]) for keys in calls.values()))
            too_new = any(end.weight_version > saved.weight_version for end in ends)
            saved.rollouts[rollout] = {} if too_new else calls.copy()
            self._hold(chain.from_iterable(saved.rollouts[rollout].values()))

    def _trim_redo_log(self, rollouts: list[str]) -> None:
        self._drop(_keys_of({rollout: self.redo_log.pop(rollout) for rollout in rollouts}))
        rollouts.clear()

    def _give_up(self, number: int) -> None:
        self._drop(self.saved.pop(number).held())
        if number == self._open:
            self._open = None

    def _replace_rollouts(self, checkpoint: int | None) -> None:
        self._trim_redo_log(list(self.redo_log))
        self._drop(_keys_of(self.live))
        restored = {} if checkpoint is None else self.saved[checkpoint].rollouts
        self.live = {rollout: calls.copy() for rollout, calls in restored.items()}
        self._hold(_keys_of(self.live))
