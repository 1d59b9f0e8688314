"""The queries with which a transaction loads state. Those that take names make one index look-up for each."""

from __future__ import annotations

from prefix_ledger.postgres import log
from prefix_ledger.postgres import projections as p
from prefix_ledger.postgres.lookups import by_index
from prefix_ledger.postgres.projections import Projection


def _select(projection: Projection, condition: str = "true") -> str:
    return f"SELECT {projection.columns('t')} FROM {projection.table} AS t WHERE t.run = %(run)s AND {condition}"


def _for_each_name(query: str) -> str:
    # OFFSET 0 stops the planner from turning one index look-up per name into a join over the whole run.
    return f"SELECT found.* FROM unnest(%(names)s::text[]) AS w (name), LATERAL ({query} OFFSET 0) AS found"


def _beside(query: str, alias: str) -> str:
    return f"LEFT JOIN LATERAL ({query} OFFSET 0) AS {alias} ON true"


_THIS_ROLLOUT = by_index("t.rollout", "w.name")
_NEWEST_ONLY = "ORDER BY t.recorded DESC LIMIT 1"

EVENTS_BY_ID = _for_each_name(f"""
SELECT {", ".join(log.EVENT_COLUMNS)} FROM ledger_state.whole_events WHERE run = %(run)s AND position = coalesce(
    (SELECT position FROM ledger_state.events WHERE run = %(run)s AND {by_index("id", "w.name")}),
    (SELECT position + ledger_state.id_number(w.name) - ledger_state.id_number(first_id) FROM (
        SELECT position, first_id FROM ledger_state.flushes
        WHERE run = %(run)s AND last_id >= w.name ORDER BY last_id LIMIT 1) AS next WHERE first_id <= w.name))
""")
ALL_ROLLOUTS = _select(p.ROLLOUTS)
ROLLOUTS = _for_each_name(_select(p.ROLLOUTS, _THIS_ROLLOUT))
ROLLOUTS_OF_SHARDS = _for_each_name(_select(p.ROLLOUTS, by_index("t.shard", "w.name")))
RETIRED = _for_each_name(_select(p.RETIRED, "t.rollout = w.name"))
CLAIMS_OF_ROLLOUTS = _for_each_name(_select(p.CLAIMS, "t.rollout = w.name"))
KEYS_OF_ROLLOUTS = _for_each_name(_select(p.KEYS, f"t.died IS NULL AND {_THIS_ROLLOUT}"))
KEYS = _for_each_name(_select(p.KEYS, by_index("t.key", "w.name")))
TOMBSTONES = _for_each_name(
    f"SELECT {p.TOMBSTONES.columns('t')} FROM ledger_state.find_condemned(%(run)s::integer, w.name) AS t"
)
UNDELETED = _for_each_name(_select(p.UNDELETED, "t.stem = w.name"))
CAPTURES = _for_each_name(_select(p.CAPTURES, _THIS_ROLLOUT))
HOLDS = _select(p.HOLDS)
ALL_SHARDS = _select(p.SHARDS)
SHARDS = _for_each_name(_select(p.SHARDS, "t.shard = w.name"))
RETAINED_CHECKPOINTS = _select(p.CHECKPOINTS, "t.ended IS NULL")
CHECKPOINTS = _select(p.CHECKPOINTS, "t.checkpoint = ANY (%(names)s::bigint[])")
ALL_FRAGMENTS = _select(p.FRAGMENTS, "t.checkpoint = ANY (%(names)s::bigint[])")
FRAGMENTS = _select(p.FRAGMENTS, "t.checkpoint = %(checkpoint)s AND t.shard = ANY (%(names)s::text[])")


def _calls_with_a_live_key(rollouts: str, condition: str) -> str:
    """By way of the live rollouts, since without a collector most of a run's keys belong to others."""
    keys = _select(p.KEYS, f"t.died IS NULL AND {condition} AND {by_index('t.rollout', 'o.rollout')}")
    return f"SELECT DISTINCT k.rollout, k.call FROM ({rollouts}) AS o, LATERAL ({keys} OFFSET 0) AS k"


_NEWER = "t.weight_version > %(version)s"
CALLS_THAT_BAR_A_PREPARE = _calls_with_a_live_key(ALL_ROLLOUTS, f"{_NEWER} AND t.recorded > %(forwarded_at)s")
CALLS_TOO_NEW_TO_CAPTURE = _calls_with_a_live_key(ROLLOUTS_OF_SHARDS, _NEWER)
# It only narrows what is loaded. The rule for `end_redo` decides among these.
CALLS_THAT_A_REDO_MAY_LEAVE = _calls_with_a_live_key(
    ALL_ROLLOUTS, f"t.recorded < %(forwarded_at)s AND ({_NEWER} OR t.recorded > %(after)s)"
)


# The rows of the next three have a rollout's columns, then a claim's, then a live key's, with nulls for what is absent.
def _calls(which_keys: str) -> str:
    this_call = "t.rollout = w.rollout AND t.call = w.call"
    return f"""
SELECT o.*, c.*, k.* FROM (SELECT unnest(%(rollouts)s::text[]) AS rollout, unnest(%(calls)s::text[]) AS call) AS w
CROSS JOIN LATERAL ({_select(p.ROLLOUTS, by_index("t.rollout", "w.rollout"))} OFFSET 0) AS o
{_beside(_select(p.KEYS, f"{this_call} AND t.died IS NULL {which_keys}"), "k")}
{_beside(_select(p.CLAIMS, this_call), "c")}
"""


WHOLE_CALLS = _calls("ORDER BY t.recorded")
ENDS_OF_CALLS = _calls(_NEWEST_ONLY)
ENDS_OF_RUNNING_CALLS = f"""
SELECT o.*, c.*, k.* FROM ({ROLLOUTS_OF_SHARDS}) AS o
{_beside(_select(p.CLAIMS, "t.rollout = o.rollout AND t.unsealed AND t.holder = o.attempt"), "c")}
{_beside(_select(p.KEYS, f"t.rollout = c.rollout AND t.call = c.call AND t.died IS NULL {_NEWEST_ONLY}"), "k")}
"""

# What the rule for `cut` reads, for each call of a flush in turn. Only an attempt that holds a call can cut it, and a
# seal would have let the chunk go. So a live chunk of the current attempt stands for the claim, and saves a look-up.
ENDS_TO_CUT = f"""
SELECT o.shard, o.attempt, o.admitted, o.completed, CASE WHEN k.own THEN o.attempt ELSE c.holder END,
    k.own OR c.unsealed, k.tokens, k.weight_version, coalesce(c.admission, k.admission),
    coalesce(c.prompt_tokens, k.prompt_tokens), coalesce(c.max_tokens, k.max_tokens)
FROM unnest(string_to_array(%(rollout)s, E'\\n'), string_to_array(%(call)s, E'\\n'))
    WITH ORDINALITY AS w (rollout, call, nth)
CROSS JOIN LATERAL (
    SELECT shard, attempt, admitted, completed FROM ledger_state.rollouts
    WHERE run = %(run)s AND {by_index("rollout", "w.rollout")} OFFSET 0) AS o
LEFT JOIN LATERAL (
    SELECT kind = 'chunk' AND attempt = o.attempt AS own, tokens, weight_version, admission, prompt_tokens, max_tokens
    FROM ledger_state.keys AS t
    WHERE run = %(run)s AND rollout = w.rollout AND call = w.call AND died IS NULL {_NEWEST_ONLY}) AS k ON true
LEFT JOIN LATERAL (
    SELECT holder, unsealed, admission, prompt_tokens, max_tokens FROM ledger_state.claims
    WHERE k.own IS NOT TRUE AND run = %(run)s AND rollout = w.rollout AND call = w.call OFFSET 0) AS c ON true
ORDER BY w.nth
"""

# Only an event on a rollout that it is asked about, or on the run as a whole, changes what one of these gives.
# So a draft need not repeat them because other shards have been writing. It is always safe to leave a query out.
OF_NAMED_ROLLOUTS = frozenset(
    {ROLLOUTS, RETIRED, CLAIMS_OF_ROLLOUTS, KEYS_OF_ROLLOUTS, WHOLE_CALLS, ENDS_OF_CALLS, ENDS_TO_CUT}
    | {SHARDS, CHECKPOINTS, FRAGMENTS}
)
