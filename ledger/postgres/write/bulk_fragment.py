"""A large `fragment`, without bringing its shard's rows to Python.

The server lists the shard's running calls as a fragment would. A call that both list alike is nothing that the rule
could object to, and its rollout is captured on the server. Every other call is loaded and judged as usual.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from prefix_ledger.core.commands import Command
from prefix_ledger.postgres.arrays import array_literal
from prefix_ledger.postgres.load.scope import CallName, Scope
from prefix_ledger.postgres.lookups import by_index
from prefix_ledger.postgres.write.messages import Statement
from prefix_ledger.postgres.write.transaction import Change

MANY_CALLS = 32

_OF_THE_SHARD = f"SELECT * FROM ledger_state.rollouts WHERE run = %(run)s AND {by_index('shard', '%(shard)s')} OFFSET 0"
# No name has a control character.
_RUNNING_CALLS = f"""
SELECT string_agg(
    concat_ws(E'\\t', o.rollout, c.call, o.attempt, coalesce(k.tokens, 0), coalesce(k.digest, '')), E'\\n')
FROM ({_OF_THE_SHARD}) AS o
CROSS JOIN LATERAL (
    SELECT call FROM ledger_state.claims
    WHERE run = %(run)s AND rollout = o.rollout AND unsealed AND holder = o.attempt OFFSET 0) AS c
LEFT JOIN LATERAL (
    SELECT tokens, digest FROM ledger_state.keys
    WHERE run = %(run)s AND rollout = o.rollout AND call = c.call AND died IS NULL ORDER BY recorded DESC LIMIT 1
) AS k ON true
"""
# The set-based form of `_capture` in core/effects.py. A rollout with payloads too new to capture is always loaded.
_CAPTURE_THE_REST = f"""
INSERT INTO ledger_state.captures (run, rollout, checkpoint, at, shard, attempt, admitted, completed)
SELECT run, rollout, %(checkpoint)s, ledger_state.placed(%(position)s), shard, attempt, admitted, completed
FROM ({_OF_THE_SHARD}) AS o
WHERE admitted < %(prepared)s AND rollout NOT IN (SELECT unnest(%(loaded)s::text[]))
"""


class Screened(NamedTuple):
    listed_alike: set[CallName]
    needs: Scope  # for all else


def screen(change: Change, run: int, fragment: Command) -> Screened:
    [[(lines,)]] = change.run([(_RUNNING_CALLS, {"run": run, "shard": fragment["shard"]})])
    entries = fragment["calls"]
    listed = {f"{e['rollout']}\t{e['call']}\t{e['attempt']}\t{e['tokens']}\t{e['digest'] or ''}": e for e in entries}
    alike = {(entry["rollout"], entry["call"]) for entry in entries}
    running = set(lines.split("\n")) if lines else set()
    others = [entry for line, entry in listed.items() if line not in running]
    alike.difference_update((entry["rollout"], entry["call"]) for entry in others)
    needs = Scope.of([{**fragment, "calls": others}])
    needs.screened_shards.add(fragment["shard"])
    for line in running.difference(listed):
        rollout, call, *_ = line.split("\t")
        needs.call_ends.add((rollout, call))
    return Screened(alike, needs)


def capture_the_rest(run: int, fragment: Command, position: int, prepared: int, loaded: Collection[str]) -> Statement:
    place = {"checkpoint": fragment["checkpoint"], "shard": fragment["shard"], "position": position}
    return _CAPTURE_THE_REST, {"run": run, **place, "prepared": prepared, "loaded": array_literal(list(loaded))}
