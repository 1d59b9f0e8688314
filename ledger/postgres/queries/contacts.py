"""When each shard was last heard from. No rule reads it: it is for operators, and for saves that lack a worker."""

from __future__ import annotations

import time
from collections.abc import Iterable

from prefix_ledger.core.events import Event
from prefix_ledger.core.state import RunState
from prefix_ledger.postgres.write.transaction import Change

SECONDS_BETWEEN_CONTACTS = 5.0

_NOTE = """
INSERT INTO ledger_state.contacts (run, shard, at) SELECT %(run)s, unnest(%(shards)s::text[]), statement_timestamp()
ON CONFLICT (run, shard) DO UPDATE SET at = excluded.at
"""


def senders(state: RunState, events: Iterable[Event]) -> set[str]:
    """The shards whose own commands were accepted. `state` is the one after the events."""
    own = [e.command for e in events if e.answer["ok"] and ("incarnation" in e.command or "incarnation" in e.answer)]
    homes = (state.rollouts.get(command["rollout"]) for command in own if "shard" not in command)
    return {command["shard"] for command in own if "shard" in command} | {each.shard for each in homes if each}


class Contacts:
    """Notes a shard only every few seconds, since each note leaves a row version behind."""

    def __init__(self) -> None:
        self._noted: dict[tuple[int, str], float] = {}

    def note(self, change: Change, run: int, shards: Iterable[str]) -> None:
        now = time.monotonic()
        due = sorted(shard for shard in shards if now >= self._noted.get((run, shard), now))
        self._noted.update(((run, shard), now + SECONDS_BETWEEN_CONTACTS) for shard in due)
        if due:
            change.send((_NOTE, {"run": run, "shards": due}))
