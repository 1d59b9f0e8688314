"""What the collector asks of the projections. Nothing here takes a lock, and no cost follows the run's age."""

from __future__ import annotations

import os
import socket
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import sqlalchemy
from sqlalchemy.dialects.postgresql import insert

from prefix_ledger.core import key_sets
from prefix_ledger.postgres.arrays import array_literal
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.tables import collectors
from prefix_ledger.postgres.write.bulk_condemn import is_collectable

# Statistics that lag behind a burst of writes must not turn each page into a scan and a sort of the whole run.
_BY_INDEX = """
SELECT set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true),
    set_config('enable_sort', 'off', true)
"""
# Captures go when their checkpoint ends. What is left to tell is that it was open at some time in the key's life.
_COULD_HAVE_HELD = "c.prepared <= k.died AND coalesce(c.committed, c.ended) >= k.recorded"
_IS_COLLECTABLE = f"k.run = :run AND k.died IS NOT NULL AND {is_collectable(':run')}"


def _nearest(ops: str, side: str, position: str) -> str:
    """The position of the accepted event of one of these ops that is nearest before ("<=") or after (">") another.

    Asking for the order by op leaves the planner only the index of milestones: see `lookups`.
    """
    nearest, order = ("max", "DESC") if side == "<=" else ("min", "ASC")
    return f"""(
    SELECT {nearest}(e.position) FROM unnest(ARRAY[{ops}]) AS w (op), LATERAL (
        SELECT position FROM ledger_state.events
        WHERE run = :run AND code IS NULL AND op IN ({ops}) AND op BETWEEN w.op AND w.op AND position {side} {position}
        ORDER BY op {order}, position {order} LIMIT 1) AS e)"""


# A commit trims the redo log up to its prepare, and these empty it.
_EMPTYING = "'start', 'restore', 'finish'"
_REDO_FROM_AT_HORIZON = f"""
SELECT greatest(0, {_nearest(_EMPTYING, "<=", ":horizon")},
    {_nearest("'prepare'", "<=", _nearest("'commit'", "<=", ":horizon"))})
FROM ledger_state.runs WHERE id = :run AND redo_from IS NOT NULL
"""
_LEFT_REDO_LOG = f"""CASE WHEN k.ground = 'retired' AND r.redo_from IS NOT NULL THEN least(
    {_nearest(_EMPTYING, ">", "k.died")}, {_nearest("'commit'", ">", _nearest("'prepare'", ">", "k.died"))}) END"""
_ENDED_LATELY = """
WITH ended_lately AS MATERIALIZED (
    SELECT prepared, committed, ended FROM ledger_state.checkpoints WHERE run = :run AND ended > :horizon)
"""
_IS_OLD = f"""k.died <= :horizon AND NOT ledger_state.in_redo_log(k.ground, k.died, ({_REDO_FROM_AT_HORIZON}))
    AND NOT EXISTS (SELECT FROM ended_lately AS c WHERE {_COULD_HAVE_HELD} OFFSET 0)"""
_COUNT_COLLECTABLE = f"SELECT count(*) FROM ledger_state.judged_keys AS k WHERE {_IS_COLLECTABLE}"
_COUNT_YOUNG = f"{_ENDED_LATELY} {_COUNT_COLLECTABLE} AND NOT ({_IS_OLD})"
_IS_KEPT = "k.ground = 'retired' AND k.died > :kept_after"
_COUNT_KEPT = f"{_ENDED_LATELY} {_COUNT_COLLECTABLE} AND {_IS_OLD} AND {_IS_KEPT}"
_COLLECTABLE = f"""{_ENDED_LATELY}
SELECT json_agg(key), json_agg(bytes), json_object_agg(key, terminal) FILTER (WHERE terminal IS NOT NULL),
    (array_agg(rollout))[count(*)], (array_agg(recorded))[count(*)]
FROM (
    SELECT k.key, k.bytes, coalesce(k.rollout, '') AS rollout, k.recorded, CASE WHEN k.ground = 'sealed' THEN (
        SELECT t.key FROM ledger_state.keys AS t
        WHERE t.run = k.run AND t.rollout = k.rollout AND t.call = k.call AND t.recorded = k.died AND t.died IS NULL
          AND t.attempt = (SELECT attempt FROM ledger_state.rollouts WHERE run = k.run AND rollout = k.rollout)
    ) END AS terminal
    FROM ledger_state.judged_keys AS k
    WHERE {_IS_COLLECTABLE} AND {_IS_OLD} AND NOT ({_IS_KEPT})
      AND (coalesce(k.rollout, ''), k.recorded) > (:rollout, :recorded)
    ORDER BY coalesce(k.rollout, ''), k.recorded LIMIT :limit
) AS page
"""
# ':' follows '9'. The range alone would also take in a plain key that only begins like a member.
_IN_PACK, _STEM_IN_PACK = (
    f"t.run = :run AND t.{name} >= w.pack || '#0' AND t.{name} < w.pack || '#:' AND t.{name} ~ '#[0-9]+$'"
    for name in ("key", "stem")
)
_UNDELETED = f"""
SELECT w.stem, w.bitmap, (SELECT bytes FROM ledger_state.find_condemned(CAST(:run AS integer), w.stem)),
    EXISTS (SELECT FROM ledger_state.keys AS t WHERE {_IN_PACK} OFFSET 0)
FROM (
    SELECT stem, bitmap, split_part(stem, '#', 1) AS pack FROM ledger_state.undeleted
    WHERE run = :run AND stem > :after ORDER BY stem LIMIT :limit
) AS w
"""
_COUNT_UNDELETED = "SELECT coalesce(sum(bit_count(bitmap)), 0) FROM ledger_state.undeleted WHERE run = :run"
_EACH_PACK = "unnest(CAST(:names AS text[])) AS w (pack)"
_UNCONDEMNED_MEMBERS = (
    f"SELECT w.pack, (SELECT count(*) FROM ledger_state.keys AS t WHERE {_IN_PACK}) FROM {_EACH_PACK}"
)
_CONDEMNED_MEMBERS = f"""
SELECT w.pack, t.* FROM {_EACH_PACK}, LATERAL (
    SELECT stem, bitmap, false FROM ledger_state.undeleted AS t WHERE {_STEM_IN_PACK}
    UNION ALL
    SELECT stem, bitmap, true FROM ledger_state.deletions AS t WHERE {_STEM_IN_PACK} OFFSET 0) AS t
"""
_UNTRACKED_PACKS = f"""
SELECT w.pack FROM {_EACH_PACK}
WHERE NOT EXISTS (SELECT FROM ledger_state.keys AS t WHERE {_IN_PACK} OFFSET 0)
  AND NOT EXISTS (SELECT FROM ledger_state.undeleted AS t WHERE {_STEM_IN_PACK} OFFSET 0)
"""
_UNTRACKED_KEYS = """
SELECT w.key, t.deleted IS NOT NULL
FROM unnest(CAST(:names AS text[])) AS w (key)
LEFT JOIN LATERAL (
    SELECT key, deleted FROM ledger_state.find_condemned(CAST(:run AS integer), w.key) OFFSET 0) AS t ON true
WHERE (t.key IS NULL OR t.deleted IS NOT NULL)
  AND NOT EXISTS (SELECT FROM ledger_state.keys WHERE run = :run AND key = w.key OFFSET 0)
"""
# A binary search: events are in the order of their times, but have no index on them.
_HORIZON = """
WITH RECURSIVE search (old, young) AS (
    SELECT CAST(0 AS bigint), coalesce(max(position), 0) + 1 FROM ledger_state.events WHERE run = :run
    UNION ALL
    SELECT CASE WHEN e.is_old THEN e.position ELSE old END, CASE WHEN e.is_old THEN young ELSE e.position END
    FROM search, LATERAL (
        SELECT position, extract(epoch FROM statement_timestamp() - at) >= :seconds AS is_old
        FROM ledger_state.events WHERE run = :run AND position = (old + young) / 2 OFFSET 0) AS e
    WHERE young - old > 1)
SELECT max(old) FROM search
"""
_STANDING = """
SELECT r.mode = 'live', EXISTS (SELECT FROM ledger_state.holds WHERE run = :run), r.launch,
    coalesce((SELECT launch FROM ledger_state.events WHERE run = :run AND position <= :horizon AND code IS NULL
              ORDER BY position DESC LIMIT 1), 0),
    r.finished AND (SELECT position FROM ledger_state.events
                    WHERE run = :run AND position > :horizon AND op = 'finish' AND code IS NULL
                    ORDER BY position DESC LIMIT 1) IS NULL,
    (SELECT json_object_agg(shard, incarnation) FROM ledger_state.shards
     WHERE run = :run AND incarnation > 1 AND joined <= :horizon)
FROM ledger_state.runs AS r WHERE r.id = :run
"""
_AMOUNTS = f"""
SELECT CASE WHEN protected THEN 'protected' ELSE 'collectable' END, {_IS_KEPT}, count(*), coalesce(sum(bytes), 0)
FROM ledger_state.judged_keys AS k WHERE run = :run GROUP BY 1, 2
UNION ALL
SELECT 'condemned', false, count(*), coalesce(sum(bytes), 0) FROM ledger_state.undeleted_keys WHERE run = :run
"""
_AGE_OF = """(
    SELECT CAST(extract(epoch FROM statement_timestamp() - at) AS float)
    FROM ledger_state.events WHERE run = :run AND position = ({}))"""
_CHECKPOINT = "SELECT c.{} FROM ledger_state.checkpoints AS c WHERE c.run = :run AND c.checkpoint = r.{}"
_COLLECTABLE_SINCE = f"""
SELECT min(greatest(k.died, {_LEFT_REDO_LOG}, (
    SELECT max(ended) FROM ledger_state.checkpoints AS c
    WHERE c.run = :run AND c.ended > k.died AND {_COULD_HAVE_HELD})))
FROM (
    SELECT died, recorded, ground FROM ledger_state.judged_keys AS k
    WHERE {_IS_COLLECTABLE} AND NOT ({_IS_KEPT}) ORDER BY died LIMIT 256) AS k
"""
_AGES = f"""
SELECT {_AGE_OF.format(_COLLECTABLE_SINCE)}, {_AGE_OF.format(_CHECKPOINT.format("committed", "head"))},
    {_AGE_OF.format(_CHECKPOINT.format("prepared", "open"))},
    (SELECT count(*) FROM ledger_state.holds WHERE run = :run),
    (SELECT count(*) FROM ledger_state.redo_entries WHERE run = :run AND retired > r.redo_from),
    (SELECT CAST(coalesce(sum(bytes), 0) AS bigint) FROM ledger_state.keys
     WHERE r.redo_from IS NOT NULL AND run = :run AND ledger_state.in_redo_log(ground, died, r.redo_from)),
    {_AGE_OF.format(f"coalesce(({_CHECKPOINT.format('prepared', 'head')}), 1)")}
FROM ledger_state.runs AS r WHERE r.id = :run
"""

NO_HORIZON = 2**62
"""A horizon is the last position whose event is old enough to act on. This one lies beyond every event."""


Place = tuple[str, int]
"""A key's rollout, which is empty for a shard's state, and the position that recorded it."""
START: Place = ("", 0)


class Candidates(NamedTuple):
    """Keys that look collectable."""

    sizes: dict[str, int | None]
    terminals: dict[str, str]  # for each chunk that has one: the terminal row that is the only ground for letting it go
    last: Place


class Undeleted(NamedTuple):
    """The condemned keys of one stem that await deletion, as in `core.key_sets`."""

    stem: str
    bitmap: int
    bytes: int | None  # of the key that is the stem itself
    pack_in_use: bool  # for a pack's members: another is recorded and not condemned


class RunStatus(NamedTuple):
    """`live` and `held` are as of now. The rest is as of the horizon, and errs toward writers being alive."""

    live: bool
    held: bool
    launch: int
    finished: bool
    incarnations: dict[str, int]  # of the shards that have joined more than once


class Usage(NamedTuple):
    keys: dict[str, int]  # by state, but for `deleted`
    bytes: dict[str, int]
    backlog_keys: int  # collectable or condemned, but for those that keep_for keeps
    backlog_bytes: int
    oldest_collectable_age: float | None  # among the keys that were let go first, but for those that keep_for keeps
    head_age: float | None
    open_checkpoint_age: float | None
    holds: int
    redo_rollouts: int
    redo_bytes: int
    save_age: float | None  # since the head's prepare, or without one the run's start


class CollectionQueries:
    """One run's queries. Each sees its own moment, so only `condemn` can say that a key may go."""

    def __init__(self, database: Database, run: int) -> None:
        self._database, self._run = database, run

    def _rows(self, query: str, **parameters: object) -> Sequence[Sequence[Any]]:
        def fetch(connection: sqlalchemy.Connection) -> Sequence[Sequence[Any]]:
            connection.exec_driver_sql(_BY_INDEX)
            return connection.execute(sqlalchemy.text(query), {"run": self._run, **parameters}).all()

        return self._database.read(fetch)

    def _for_each(self, query: str, names: Collection[str]) -> Sequence[Sequence[Any]]:
        return self._rows(query, names=array_literal(sorted(names))) if names else []

    def horizon(self, min_age: float) -> int:
        return int(self._rows(_HORIZON, seconds=min_age)[0][0]) if min_age else NO_HORIZON

    def run_status(self, horizon: int) -> RunStatus:
        if not (found := self._rows(_STANDING, horizon=horizon)):  # the run has been removed
            return RunStatus(False, False, 0, False, {})
        ((live, held, launch, launch_then, finished, incarnations),) = found
        if launch_then != launch:
            return RunStatus(live, held, launch_then, False, {})
        return RunStatus(live, held, launch, finished, incarnations or {})

    def collectable(self, horizon: int, after: Place, limit: int, kept_after: int = NO_HORIZON) -> Candidates:
        """A page, in order of place, of those that were already collectable at the horizon.

        It leaves out the rollouts that were retired after the position `kept_after`.
        """
        page = self._rows(
            _COLLECTABLE, horizon=horizon, kept_after=kept_after, rollout=after[0], recorded=after[1], limit=limit
        )
        [(keys, sizes, terminals, rollout, recorded)] = page
        if not keys:
            return Candidates({}, {}, after)
        return Candidates(dict(zip(keys, sizes, strict=True)), terminals or {}, (rollout, recorded))

    def count_collectable(self) -> int:
        return int(self._rows(_COUNT_COLLECTABLE)[0][0])

    def count_young(self, horizon: int) -> int:
        return int(self._rows(_COUNT_YOUNG, horizon=horizon)[0][0])

    def count_kept(self, horizon: int, kept_after: int) -> int:
        """Counts the keys that `collectable` would give, had they not been retired after `kept_after`."""
        return int(self._rows(_COUNT_KEPT, horizon=horizon, kept_after=kept_after)[0][0])

    def undeleted(self, after: str, limit: int) -> list[Undeleted]:
        """A page of `limit` stems, in their order."""
        rows = self._rows(_UNDELETED, after=after, limit=limit)
        return [Undeleted(stem, key_sets.from_bytes(bitmap), *rest) for stem, bitmap, *rest in rows]

    def count_condemned(self) -> int:
        return int(self._rows(_COUNT_UNDELETED)[0][0])

    def uncondemned_members(self, packs: Collection[str]) -> dict[str, int]:
        """How many of each pack's keys are recorded and not condemned."""
        return {row[0]: row[1] for row in self._for_each(_UNCONDEMNED_MEMBERS, packs)}

    def condemned_members(self, packs: Collection[str]) -> dict[str, dict[str, bool]]:
        """Each pack's condemned keys, and whether each is deleted too."""
        found: dict[str, dict[str, bool]] = {pack: {} for pack in packs}
        for pack, stem, bitmap, deleted in self._for_each(_CONDEMNED_MEMBERS, packs):
            found[pack].update(dict.fromkeys(key_sets.keys_in({stem: key_sets.from_bytes(bitmap)}), deleted))
        return found

    def untracked_packs(self, packs: Collection[str]) -> list[str]:
        """Gives the packs that the ledger does not expect the store to have."""
        return [pack for (pack,) in self._for_each(_UNTRACKED_PACKS, packs)]

    def untracked_keys(self, keys: Collection[str]) -> dict[str, bool]:
        """Gives the keys that the ledger does not expect the store to have, and whether each was deleted."""
        return {row[0]: row[1] for row in self._for_each(_UNTRACKED_KEYS, keys)}

    def usage(self, keep_for: float = 0) -> Usage:
        keys = dict.fromkeys(("protected", "collectable", "condemned"), 0)
        sizes, kept_after = keys.copy(), self.horizon(keep_for)
        backlog_keys = backlog_bytes = 0
        for state, is_kept, count, size in self._rows(_AMOUNTS, kept_after=kept_after):
            keys[state], sizes[state] = keys[state] + count, sizes[state] + int(size)
            if state != "protected" and not is_kept:
                backlog_keys, backlog_bytes = backlog_keys + count, backlog_bytes + int(size)
        return Usage(keys, sizes, backlog_keys, backlog_bytes, *self._rows(_AGES, kept_after=kept_after)[0])

    def note_pass(self, error: str | None, terminal_missing: int) -> None:
        noted = {
            "pid": os.getpid(),
            "passed": sqlalchemy.func.statement_timestamp(),
            "error": error,
            "terminal_missing": terminal_missing,
        }
        row = insert(collectors).values(run=self._run, host=socket.gethostname(), **noted)
        self._database.rows(row.on_conflict_do_update(index_elements=["run", "host"], set_=noted))
