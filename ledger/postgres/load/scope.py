"""Which part of a run's state some commands can read or change, judged from the commands alone."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from prefix_ledger.core.commands import Command
from prefix_ledger.core.key_sets import KeySet, add_keys, key_set

CallName = tuple[str, str]


@dataclass
class Scope:
    ids: set[str] = field(default_factory=set)
    new_keys: set[str] = field(default_factory=set)  # to see that they are new
    judged_keys: set[str] = field(default_factory=set)  # with what protects them
    deleted_keys: KeySet = field(default_factory=dict)
    deletes: int = 0
    stems: set[str] = field(default_factory=set)  # of the judged and the deleted keys
    rollouts: set[str] = field(default_factory=set)
    admitted: set[str] = field(default_factory=set)
    whole_rollouts: set[str] = field(default_factory=set)  # with every call and key
    call_ends: set[CallName] = field(default_factory=set)  # with the newest key only, so a long prefix costs no more
    whole_calls: set[CallName] = field(default_factory=set)
    listed_ends: list[tuple[CallName, int]] = field(default_factory=list)  # where fragments say that a chunk ends
    shards: set[str] = field(default_factory=set)
    populated_shards: set[str] = field(default_factory=set)  # with their rollouts
    contributing_shards: set[str] = field(default_factory=set)  # with their running calls
    screened_shards: set[str] = field(default_factory=set)  # of those, the ones that need only the calls named here
    checkpoints: set[int] = field(default_factory=set)
    labels: set[str] = field(default_factory=set)
    oldest_prepare: int | None = None  # calls with newer weights than this
    redo_endings: list[Command] = field(default_factory=list)  # the calls that each of these may forget
    all_shards: bool = False
    all_rollouts: bool = False
    retained_checkpoints: bool = False
    holds: bool = False

    @classmethod
    def of(cls, commands: Iterable[Command]) -> Scope:
        needs = cls()
        for command in commands:
            if "id" in command:
                needs.ids.add(command["id"])
            if "rollout" in command:
                needs._add_on_rollout(command)
            else:
                needs._add_on_run(command)
        return needs

    @property
    def is_wide(self) -> bool:
        """Whether it takes in rollouts that no command names."""
        return self.all_rollouts or bool(self.populated_shards) or self.oldest_prepare is not None

    def _add_on_rollout(self, command: Command) -> None:
        op, rollout = command["op"], command["rollout"]
        self.rollouts.add(rollout)
        if "key" in command:
            self.new_keys.add(command["key"])
        # These neither let a call's keys go nor hand them out.
        if op == "cut" or (op == "begin" and "restart" not in command):
            self.call_ends.add((rollout, command["call"]))
        elif "call" in command:
            self.whole_calls.add((rollout, command["call"]))
        elif op == "admit":
            self.shards.add(command["shard"])
            self.admitted.add(rollout)
        elif not command.get("carry"):
            self.whole_rollouts.add(rollout)

    def _add_on_run(self, command: Command) -> None:
        op = command["op"]
        if "checkpoint" in command:
            self.checkpoints.add(command["checkpoint"])
        if "shard" in command:
            self.shards.add(command["shard"])
            self.populated_shards.add(command["shard"])
        self.all_shards |= op in ("restore", "reshard", "prepare", "commit")
        self.retained_checkpoints |= op in ("restore", "commit", "condemn")
        self.holds |= op in ("condemn", "hold")
        if op == "reshard":
            self.all_rollouts = True
            self.rollouts.update(command.get("moves", ()))
        elif op == "restore" and "label" in command:
            self.labels.add(command["label"])
        elif op == "prepare":
            version = command["weight_version"]
            self.oldest_prepare = version if self.oldest_prepare is None else min(version, self.oldest_prepare)
        elif op == "end_redo":
            self.all_rollouts = True
            self.redo_endings.append(command)
        elif op == "fragment":
            self._add_fragment(command)
        elif op == "condemn":
            self.judged_keys.update(command["keys"])
            self.stems.update(key_set(command["keys"]))
        elif op == "deleted":
            named = key_set(command["keys"])
            add_keys(self.deleted_keys, named)
            self.stems.update(named)
            self.deletes += 1

    def _add_fragment(self, command: Command) -> None:
        self.contributing_shards.add(command["shard"])
        if "state" in command:
            self.new_keys.add(command["state"]["key"])
        for entry in command["calls"]:
            name = (entry["rollout"], entry["call"])
            self.rollouts.add(entry["rollout"])
            self.call_ends.add(name)
            self.listed_ends.append((name, entry["tokens"]))
