"""A large `condemn`, without bringing its keys' rows to Python.

The rule's SQL form vouches for the keys that are collectable, which are nearly all of a collector's. Their rows become
tombstones on the server. Every other key is loaded and judged as usual, so one that the search misses is only slower.
"""

from __future__ import annotations

from collections.abc import Collection

from prefix_ledger.core.events import Event
from prefix_ledger.postgres.arrays import array_literal
from prefix_ledger.postgres.load.unused_names import grouped
from prefix_ledger.postgres.write.transaction import Statement, Transaction

MANY_KEYS = 64


def is_collectable(run: str) -> str:
    """For a row `k` of `judged_keys`. Most keys were let go before any retained checkpoint, and need no look-up."""
    oldest = f"SELECT min(prepared) FROM ledger_state.checkpoints WHERE run = {run} AND ended IS NULL"
    redo_from = f"SELECT redo_from FROM ledger_state.runs WHERE id = {run}"
    return f"""k.run = {run} AND k.died IS NOT NULL AND CASE
    WHEN ledger_state.in_redo_log(k.ground, k.died, ({redo_from})) THEN false
    WHEN k.died < coalesce(({oldest}), ledger_state.never()) THEN true ELSE NOT k.protected END"""


_FIND = f"""
SELECT string_agg(found.key, E'\\n'), string_agg(found.place::text, E'\\n')
FROM unnest(%(least)s::text[], %(most)s::text[], %(limit)s::bigint[]) AS w (least, most, enough), LATERAL (
    SELECT k.key, k.place FROM ledger_state.judged_keys AS k
    WHERE {is_collectable("%(run)s")} AND k.key BETWEEN w.least AND w.most ORDER BY k.key LIMIT w.enough) AS found
"""
_MOVE = """
WITH gone AS (
    DELETE FROM ledger_state.keys WHERE ctid = ANY (%(places)s::tid[])
    RETURNING run, key, kind, ground, rollout, call, checkpoint, bytes, recorded, died)
INSERT INTO ledger_state.tombstones
    (run, key, kind, ground, condemned, rollout, call, checkpoint, bytes, recorded, died)
SELECT run, key, kind, ground, %(position)s, rollout, call, checkpoint, bytes, recorded, died FROM gone
"""


def find_collectable(transaction: Transaction, run: int, keys: Collection[str]) -> dict[str, str]:
    """Those of the keys that the rule lets go, each with the place of its row. One search covers a pack's."""
    packs = grouped(keys, "#")
    ranges = {
        "least": array_literal(list(map(min, packs))),
        "most": array_literal(list(map(max, packs))),
        "limit": array_literal([2 * len(pack) for pack in packs]),  # a few keys must not cost a whole pack's rows
    }
    [[(names, places)]] = transaction.run([(_FIND, {"run": run, **ranges})])
    found = dict(zip(names.split("\n"), places.split("\n"), strict=True)) if names else {}
    return {key: found[key] for key in keys if key in found}


def move_condemned(condemn: Event, collectable: dict[str, str]) -> list[Statement]:
    """Turns the rows of those that the answer lists into tombstones. Under a hold it lists none."""
    places = [collectable[key] for key in condemn.answer["condemned"] if key in collectable]
    return [(_MOVE, {"places": array_literal(places), "position": condemn.position})] if places else []
