"""A large `condemn`, without bringing its keys' rows to Python.

The rule's SQL form vouches for the keys that are collectable, which are nearly all of a collector's. Their rows become
tombstones on the server. Every other key is loaded and judged as usual, so one that the search misses is only slower.
"""

from __future__ import annotations

from prefix_ledger.core.events import Event
from prefix_ledger.postgres.arrays import array_literal
from prefix_ledger.postgres.lookups import by_index
from prefix_ledger.postgres.write.messages import Statement
from prefix_ledger.postgres.write.transaction import Change

MANY_KEYS = 8


def is_collectable(run: str) -> str:
    """For a row `k` of `judged_keys`. Most keys were let go before any retained checkpoint, and need no look-up."""
    oldest = f"SELECT min(prepared) FROM ledger_state.checkpoints WHERE run = {run} AND ended IS NULL"
    redo_from = f"SELECT redo_from FROM ledger_state.runs WHERE id = {run}"
    return f"""CASE
    WHEN k.died IS NULL OR ledger_state.in_redo_log(k.ground, k.died, ({redo_from})) THEN false
    WHEN k.died < coalesce(({oldest}), ledger_state.never()) THEN true ELSE NOT k.protected END"""


_PLACE = "coalesce(rollout, ''), recorded"
# Judged within the search, since a subquery with a limit would look up what protects every key.
_JUDGED = f"SELECT key, place, {is_collectable('%(run)s')} AS may_go FROM ledger_state.judged_keys AS k"
_FOUND = "SELECT string_agg(key, E'\\n'), string_agg(place::text, E'\\n') FROM ({}) AS k WHERE may_go"
# A collector lists its keys in the order of this index, so one search from the first finds most or all of them.
_FIND_FROM_FIRST = _FOUND.format(f"""
SELECT k.* FROM (SELECT rollout AS name, recorded AS position FROM ledger_state.keys
    WHERE run = %(run)s AND {by_index("key", "%(first)s")}) AS w, LATERAL (
    {_JUDGED}
    WHERE run = %(run)s AND died IS NOT NULL AND ({_PLACE}) >= (coalesce(w.name, ''), w.position)
    ORDER BY {_PLACE} LIMIT %(count)s) AS k""")
_FIND_EACH = _FOUND.format(f"""
SELECT k.* FROM string_to_table(%(keys)s, E'\\n') AS w (name), LATERAL (
    {_JUDGED} WHERE run = %(run)s AND {by_index("key", "w.name")} OFFSET 0) AS k""")
# A collectable key is never protected again. But another collector may condemn it, and VACUUM FULL may move its row.
_GONE_FROM_ITS_PLACE = """
SELECT FROM (SELECT string_to_table(%(keys)s, E'\\n') AS name, string_to_table(%(places)s, E'\\n')::tid AS place) AS w
WHERE (SELECT (run, key) = (%(run)s, w.name) FROM ledger_state.keys WHERE ctid = w.place) IS NOT TRUE LIMIT 1
"""
_NOW = "ledger_state.placed(%(position)s)"
_MOVE = f"""
WITH gone AS (
    DELETE FROM ledger_state.keys WHERE ctid = ANY (%(places)s::tid[])
    RETURNING key, kind, ground, rollout, call, checkpoint, bytes, recorded, died
), flushed AS MATERIALIZED (
    SELECT coalesce(range_agg(int8range(position, position + cuts)), '{{}}') AS positions
    FROM (SELECT DISTINCT split_part(key, '#', 1) AS pack FROM gone) AS w, LATERAL (
        SELECT position, cuts FROM ledger_state.flushes
        WHERE run = %(run)s AND {by_index("pack", "w.pack")} OFFSET 0) AS f
), grouped AS (
    INSERT INTO ledger_state.chunk_tombstones (run, rollout, ground, condemned, died, recorded)
    SELECT %(run)s, rollout, ground, {_NOW}, died, array_agg(recorded) FROM gone
    WHERE recorded <@ (SELECT positions FROM flushed) GROUP BY rollout, died, ground
)
INSERT INTO ledger_state.tombstones
    (run, key, kind, ground, condemned, rollout, call, checkpoint, bytes, recorded, died)
SELECT %(run)s, key, kind, ground, {_NOW}, rollout, call, checkpoint, bytes, recorded, died FROM gone
WHERE NOT recorded <@ (SELECT positions FROM flushed)
"""


def find_collectable(change: Change, run: int, keys: list[str]) -> dict[str, str]:
    """Those of the keys that the rule lets go, each with the place of its row."""
    found = _places(change, (_FIND_FROM_FIRST, {"run": run, "first": keys[0], "count": len(keys)}))
    if list(found) != keys:
        found = {key: found[key] for key in keys if key in found}
        if others := "\n".join(key for key in keys if key not in found):
            found |= _places(change, (_FIND_EACH, {"run": run, "keys": others}))
    rows = {"run": run, "keys": "\n".join(found), "places": "\n".join(found.values())}
    change.expect_no_rows((_GONE_FROM_ITS_PLACE, rows))
    return found


def _places(change: Change, search: Statement) -> dict[str, str]:
    [(names, places)] = change.search(search)
    return dict(zip(names.split("\n"), places.split("\n"), strict=True)) if names else {}


def move_condemned(run: int, condemn: Event, collectable: dict[str, str]) -> list[Statement]:
    """Turns the rows of those that the answer lists into tombstones. Under a hold it lists none."""
    places = list(filter(None, map(collectable.get, condemn.answer["condemned"])))
    return [(_MOVE, {"run": run, "places": array_literal(places), "position": condemn.position})] if places else []
