"""A large `condemn`, without bringing its keys' rows to Python.

The rule's SQL form vouches for the keys that are collectable, which are nearly all of a collector's. Their rows become
tombstones on the server. Every other key is loaded and judged as usual, so one that the search misses is only slower.
"""

from __future__ import annotations

from collections.abc import Collection

from prefix_ledger.core.events import Event
from prefix_ledger.postgres.arrays import array_literal
from prefix_ledger.postgres.write.transaction import Statement, Transaction

MANY_KEYS = 8


def is_collectable(run: str) -> str:
    """For a row `k` of `judged_keys`. Most keys were let go before any retained checkpoint, and need no look-up."""
    oldest = f"SELECT min(prepared) FROM ledger_state.checkpoints WHERE run = {run} AND ended IS NULL"
    redo_from = f"SELECT redo_from FROM ledger_state.runs WHERE id = {run}"
    return f"""CASE
    WHEN k.died IS NULL OR ledger_state.in_redo_log(k.ground, k.died, ({redo_from})) THEN false
    WHEN k.died < coalesce(({oldest}), ledger_state.never()) THEN true ELSE NOT k.protected END"""


_FIND = f"""
SELECT string_agg(key, E'\\n'), string_agg(place::text, E'\\n') FROM (
    SELECT found.* FROM string_to_table(%(keys)s, E'\\n') AS w (key), LATERAL (
        SELECT k.key, k.place FROM ledger_state.judged_keys AS k
        WHERE k.run = %(run)s AND k.key = w.key AND {is_collectable("%(run)s")} OFFSET 0) AS found) AS found
"""
_MOVE = """
WITH gone AS (
    DELETE FROM ledger_state.keys WHERE ctid = ANY (%(places)s::tid[])
    RETURNING key, kind, ground, rollout, call, checkpoint, bytes, recorded, died
), flushed AS MATERIALIZED (
    SELECT coalesce(range_agg(int8range(position, position + cuts)), '{}') AS positions
    FROM (SELECT DISTINCT split_part(key, '#', 1) AS pack FROM gone) AS w, LATERAL (
        SELECT position, cuts FROM ledger_state.flushes
        WHERE run = %(run)s AND pack BETWEEN w.pack AND w.pack ORDER BY pack OFFSET 0) AS f
), grouped AS (
    INSERT INTO ledger_state.chunk_tombstones (run, rollout, ground, condemned, died, recorded)
    SELECT %(run)s, rollout, ground, %(position)s, died, array_agg(recorded) FROM gone
    WHERE recorded <@ (SELECT positions FROM flushed) GROUP BY rollout, died, ground
)
INSERT INTO ledger_state.tombstones
    (run, key, kind, ground, condemned, rollout, call, checkpoint, bytes, recorded, died)
SELECT %(run)s, key, kind, ground, %(position)s, rollout, call, checkpoint, bytes, recorded, died FROM gone
WHERE NOT recorded <@ (SELECT positions FROM flushed)
"""


def find_collectable(transaction: Transaction, run: int, keys: Collection[str]) -> dict[str, str]:
    """Those of the keys that the rule lets go, each with the place of its row."""
    [[(names, places)]] = transaction.run([(_FIND, {"run": run, "keys": "\n".join(keys)})])
    return dict(zip(names.split("\n"), places.split("\n"), strict=True)) if names else {}


def move_condemned(run: int, condemn: Event, collectable: dict[str, str]) -> list[Statement]:
    """Turns the rows of those that the answer lists into tombstones. Under a hold it lists none."""
    places = [collectable[key] for key in condemn.answer["condemned"] if key in collectable]
    return [(_MOVE, {"run": run, "places": array_literal(places), "position": condemn.position})] if places else []
