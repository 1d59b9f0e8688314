"""Where a run stands. Each query here costs by the run's live state, and none by its age."""

from __future__ import annotations

from datetime import timedelta

from prefix_ledger.audit.job_notes import why_rolled_back
from prefix_ledger.audit.live.public_views import Row, RunViews
from prefix_ledger.core.once_format import RESULT_SUFFIX
from prefix_ledger.core.text import counted

COLLECTOR_SILENCE = timedelta(minutes=5)
RECENT_EVENTS = 10_000
# A redo log is only trimmed by a commit. Past any of these, it looks as if the job never checkpoints.
REDO_AGE = timedelta(hours=6)
REDO_ROLLOUTS = 100_000
REDO_ROLLOUTS_WITHOUT_HEAD = 1_000

_NAMED_SHARDS = 10
_REDO_ROLLOUTS_MEASURED = 10_000  # only their events say how long their calls are, which costs a look-up for each
_SHARDS = """
SELECT shard, incarnation, rollouts, joined_at, last_heard, host, pid
FROM ledger.shards WHERE run = :run AND active ORDER BY shard
"""
_CALLS = """
SELECT CASE WHEN call ~ :result THEN 'result' ELSE state END AS state, count(*) AS calls, sum(tokens) AS tokens
FROM ledger.calls WHERE run = :run GROUP BY 1
"""
_TO_LEARN_AGAIN = "SELECT count(*) AS rollouts FROM ledger.redo WHERE run = :run"
_SEALED_IN_REDO_LOG = """
SELECT coalesce(sum(calls), 0) AS calls, CASE WHEN :measure THEN coalesce(sum(tokens), 0) END AS tokens
FROM (
    SELECT rollout, count(*) AS calls, array_agg(key) AS keys FROM ledger.holders
    WHERE run = :run AND holder = 'redo_log' AND kind = 'terminal' AND call !~ :result GROUP BY rollout
) AS held
CROSS JOIN LATERAL (
    SELECT sum(CAST(data ->> 'tokens' AS bigint)) AS tokens FROM ledger.events AS e
    WHERE :measure AND run = :run AND e.rollout = held.rollout AND op = 'seal' AND code IS NULL
        AND data ->> 'key' = ANY (keys)
) AS seals
"""
_RESTORE_META = "SELECT data -> 'meta' AS meta FROM ledger.events WHERE run = :run AND position = :position"
_LAST_RESTORE = """
SELECT position, forward, checkpoint, rollouts_reused, tokens_reused, share_reused, time_saved, partial
FROM ledger.last_restore WHERE run = :run
"""
# These two read an index that has entries only for the steps of a redo.
_DRIFT = """
SELECT (array_agg(drift ORDER BY position DESC))[1] AS latest, max(drift) AS highest
FROM ledger.drift WHERE run = :run AND launch = :launch HAVING count(*) > 0
"""
_REDO_END = """
SELECT position, at, data -> 'weight_version' AS weight_version, data ->> 'reason' AS reason,
    sum(CAST(answer ->> 'tokens' AS numeric)) OVER () AS tokens_forgotten
FROM ledger.events WHERE run = :run AND launch = :launch AND op = 'end_redo' AND code IS NULL ORDER BY position LIMIT 1
"""
_ROLLOUTS = """
SELECT count(*) AS live, count(*) FILTER (WHERE complete) AS complete FROM ledger.rollouts WHERE run = :run
"""
_MISSING = "SELECT shard FROM ledger.fragments WHERE run = :run AND checkpoint = :number AND missing ORDER BY shard"
_STORAGE = """
SELECT state, holder, checkpoint, sum(keys) AS keys, sum(bytes) AS bytes
FROM ledger.storage WHERE run = :run AND state <> 'deleted'
GROUP BY state, holder, checkpoint ORDER BY state <> 'protected', state, holder, checkpoint DESC
"""
_REFUSALS = """
SELECT code, count(*) AS count, max(at) AS last_at FROM ledger.refusals
WHERE run = :run AND position > :after GROUP BY code ORDER BY count DESC, code
"""
_COLLECTORS = """
SELECT host, pid, last_pass, age, error, terminal_missing FROM ledger.collectors WHERE run = :run ORDER BY age
"""


def status(views: RunViews) -> Row:
    run = views.about("*, now() AS now")
    calls = {row.pop("state"): row for row in views.rows(_CALLS, result=RESULT_SUFFIX)}
    found = {
        **run,
        "shards": views.rows(_SHARDS),
        "rollouts": views.first(_ROLLOUTS),
        "calls": {state: calls.get(state, {"calls": 0, "tokens": 0}) for state in ("running", "offered", "sealed")},
        "results": calls.get("result", {"calls": 0})["calls"],
        "last_restore": _last_restore(views),
        "drift": views.first(_DRIFT, launch=run["launch"]),
        "redo_end": views.first(_REDO_END, launch=run["launch"]) if run["went_forward"] else None,
        "checkpoints": views.checkpoints(retained_only=True),
        "waiting_for": [row["shard"] for row in views.rows(_MISSING, number=run["open_checkpoint"] or 0)],
        "holds": views.holds(),
        "storage": storage(views),
        "collectors": collectors(views),
        "recent_refusals": views.rows(_REFUSALS, after=run["position"] - RECENT_EVENTS),
    }
    found["redo_log"] = _redo_log(views, found) if run["redo"] else None
    return {**found, "attention": _attention(found) if run["mode"] == "live" else []}


def _last_restore(views: RunViews) -> Row | None:
    if (restore := views.first(_LAST_RESTORE)) is None:
        return None
    [opening] = views.rows(_RESTORE_META, position=restore["position"])
    return {**restore, "rollback_reason": why_rolled_back(opening["meta"])}


def _redo_log(views: RunViews, found: Row) -> Row:
    held = [row for row in found["storage"] if row["holder"] == "redo_log"]
    measure = found["redo_rollouts"] <= _REDO_ROLLOUTS_MEASURED
    return {
        "rollouts": found["redo_rollouts"],
        **{amount: sum(row[amount] for row in held) for amount in ("keys", "bytes")},
        "sealed": views.first(_SEALED_IN_REDO_LOG, result=RESULT_SUFFIX, measure=measure),
        "since": next((each["prepared_at"] for each in found["checkpoints"] if each["head"]), found["started_at"]),
        "to_learn_again": views.rows(_TO_LEARN_AGAIN)[0]["rollouts"],
    }


def storage(views: RunViews) -> list[Row]:
    """Gives the keys and bytes that are still in the store, by their state and what holds them."""
    return views.rows(_STORAGE)


def collectors(views: RunViews) -> list[Row]:
    """Gives the latest pass from each host, newest first."""
    return [{**row, "alive": row["age"] < COLLECTOR_SILENCE} for row in views.rows(_COLLECTORS)]


def backlog(stored: list[Row]) -> int:
    """Counts the keys that a collector could condemn now. Those that a hold or `keep_for` keeps are left out."""
    return sum(row["keys"] for row in stored if row["state"] == "collectable" and row["holder"] is None)


def collector_concerns(passes: list[Row], stored: list[Row]) -> list[str]:
    concerns = [f"the collector on {each['host']} met {each['error']}" for each in passes[:1] if each["error"]]
    waiting = backlog(stored) + sum(row["keys"] for row in stored if row["state"] == "condemned")
    if waiting and not any(each["alive"] for each in passes):
        since = f"since {passes[0]['last_pass']:%Y-%m-%d %H:%M:%S %Z}" if passes else "yet"
        concerns.append(f"no collector has passed {since}, and the backlog is {waiting:,}: run `prefix-ledger gc`")
    return concerns


def _attention(found: Row) -> list[str]:
    concerns = []
    if waiting := found["waiting_for"]:
        more = f" and {len(waiting) - _NAMED_SHARDS} more" if len(waiting) > _NAMED_SHARDS else ""
        concerns.append(f"checkpoint {found['open_checkpoint']} waits for {', '.join(waiting[:_NAMED_SHARDS])}{more}")
    elif found["open_checkpoint"] is not None:
        concerns.append(f"checkpoint {found['open_checkpoint']} has every fragment, and waits for the trainer's commit")
    if (redo := found["redo_log"]) and redo["rollouts"]:
        most = REDO_ROLLOUTS_WITHOUT_HEAD if found["head"] is None else REDO_ROLLOUTS
        if redo["rollouts"] >= most or found["now"] - redo["since"] >= REDO_AGE:
            concerns.append(
                f"no checkpoint has trimmed the redo log since {redo['since']:%Y-%m-%d %H:%M:%S %Z}. It keeps "
                f"{counted(redo['rollouts'], 'retired rollout')} in the store, and grows until the job commits one"
            )
    concerns += [f"the hold {hold['name']!r} stops collection" for hold in found["holds"]]
    if found["store"] is not None:
        concerns += collector_concerns(found["collectors"], found["storage"])
    return concerns
