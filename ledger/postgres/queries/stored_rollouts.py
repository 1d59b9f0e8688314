"""What the ledger says of the rollouts that still have payloads. Nothing here takes a lock."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy

from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.queries.log_pages import Fetch, fetch_in_snapshot

PAGE_KEYS = 2048

# Statistics that lag behind a burst of writes must not turn each page into a scan of the whole run.
_BY_INDEX = "SELECT set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true)"
_NEXT_NAMES = """
SELECT DISTINCT rollout FROM (
    SELECT rollout FROM ledger_state.keys WHERE run = %(run)s AND rollout > %(after)s ORDER BY rollout LIMIT %(limit)s
) AS page ORDER BY rollout
"""
_OF_EACH = "SELECT w.name, t.* FROM unnest(%(names)s::text[]) AS w (name), LATERAL ({} OFFSET 0) AS t"
_OWN = "run = %(run)s AND rollout = w.name"
_KEYS = _OF_EACH.format(f"""
SELECT recorded, key, kind, call, digest, tokens, prompt_tokens, bytes, ending ->> 'finish_reason', died, ground
FROM ledger_state.keys WHERE {_OWN}""")
_MILESTONES = _OF_EACH.format(f"""
SELECT position, op, at, data FROM ledger_state.events
WHERE {_OWN} AND code IS NULL AND op || '' IN ('admit', 'complete', 'retire')""")
_CAME_BACK = _OF_EACH.format(f"SELECT redo_position FROM ledger_state.rollouts WHERE {_OWN} AND redo_position > 0")
_THINNED = _OF_EACH.format(f"""
SELECT died FROM ledger_state.tombstones WHERE {_OWN}
UNION SELECT died FROM ledger_state.chunk_tombstones WHERE {_OWN}""")
_LINEAGE = "SELECT lineage FROM ledger_state.runs WHERE id = %(run)s"


class StoredKey(NamedTuple):
    """Part of a `core.state.Key`. They sort in the order in which they were recorded."""

    recorded: int
    key: str
    kind: str
    call: str
    digest: str
    tokens: int
    prompt_tokens: int
    bytes: int | None
    finish_reason: str | None
    died: int | None
    ground: str | None


class Milestone(NamedTuple):
    """A rollout's `admit`, `complete` or `retire`."""

    position: int
    op: str
    at: datetime
    data: dict[str, Any]


@dataclass(slots=True)
class StoredRollout:
    name: str
    lineage: list[int]  # the run's, at the same moment
    keys: list[StoredKey] = field(default_factory=list)
    milestones: list[Milestone] = field(default_factory=list)
    came_back_from: int | None = None  # the `retire` that going forward undid, while the rollout is live again
    thinned: set[int] = field(default_factory=set)  # the positions that let go of keys which are now condemned


def next_names(database: Database, run: int, after: str) -> list[str]:
    """The following rollouts in order of name: about a page of keys."""
    wanted = {"run": run, "after": after, "limit": PAGE_KEYS}
    return [name for (name,) in database.read(lambda snapshot: _by_index(snapshot)(_NEXT_NAMES, wanted))]


def load(database: Database, run: int, names: list[str]) -> list[StoredRollout]:
    """Those of them that have keys, as of one moment."""

    def read(snapshot: sqlalchemy.Connection) -> list[StoredRollout]:
        fetch, wanted = _by_index(snapshot), {"run": run, "names": names}
        keys = defaultdict(list)
        for name, *key in fetch(_KEYS, wanted):
            keys[name].append(StoredKey(*key))
        if not keys:
            return []
        [(lineage,)] = fetch(_LINEAGE, wanted)
        found = {name: StoredRollout(name, lineage, sorted(keys[name])) for name in names if name in keys}
        wanted["names"] = list(found)
        for name, *milestone in sorted(fetch(_MILESTONES, wanted)):
            found[name].milestones.append(Milestone(*milestone))
        for name, position in fetch(_CAME_BACK, wanted):
            found[name].came_back_from = position
        for name, position in fetch(_THINNED, wanted):
            found[name].thinned.add(position)
        return list(found.values())

    return database.read(read) if names else []


def _by_index(snapshot: sqlalchemy.Connection) -> Fetch:
    fetch = fetch_in_snapshot(snapshot)
    fetch(_BY_INDEX, None)
    return fetch
