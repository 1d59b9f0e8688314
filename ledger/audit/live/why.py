"""Why a key or a rollout is still here, or what became of it. Each query is a look-up by that name."""

from __future__ import annotations

from prefix_ledger.audit.live.public_views import Row, RunViews
from prefix_ledger.core.errors import NotRecorded

_GROUNDS = {
    "sealed": "its call was sealed, and the terminal row replaced it",
    "restarted": "its call was restarted",
    "superseded": "its attempt was superseded without carry",
    "forgotten": "its rollout was completed without its call",
    "retired": "its rollout was retired",
    "abandoned": "a restore went back to a state without it",
    "finished": "the run was finished",
    "checkpoint_gone": "its checkpoint was released or aborted",
    "orphan": "no command ever recorded it",
}
_KEY = "SELECT key, kind, bytes, state, reason, rollout, call FROM ledger.protection WHERE run = :run AND key = :name"
_HOLDERS = """
SELECT h.holder, h.rollout, h.call, h.checkpoint, c.state AS checkpoint_state, c.label, c.pinned, h.keys, h.bytes
FROM (
    SELECT holder, rollout, CASE holder WHEN 'call' THEN call END AS call, checkpoint,
        count(*) AS keys, coalesce(sum(bytes), 0) AS bytes
    FROM ledger.holders WHERE run = :run AND {column} = :name GROUP BY 1, 2, 3, 4
) AS h
LEFT JOIN LATERAL (
    SELECT state, label, pinned FROM ledger.checkpoints WHERE run = :run AND checkpoint = h.checkpoint LIMIT 1
) AS c ON true
ORDER BY h.holder, h.call, h.checkpoint
"""
_DELETION = """
SELECT ground, ground_position, ground_event, ground_at, condemned_position, condemned_at, deleted_position, deleted_at,
    role, host, pid
FROM ledger.deletions WHERE run = :run AND key = :name
"""
_LIVE = "SELECT shard, attempt, complete FROM ledger.rollouts WHERE run = :run AND rollout = :name"
_CALLS = "SELECT call, state, tokens FROM ledger.calls WHERE run = :run AND rollout = :name ORDER BY call"
_KEYS = """
SELECT state, reason, count(*) AS keys, coalesce(sum(bytes), 0) AS bytes
FROM ledger.protection WHERE run = :run AND rollout = :name GROUP BY state, reason ORDER BY state, reason
"""
# OFFSET 0, or the planner might walk the log backwards until it met the rollout.
_LAST_EVENT = """
SELECT * FROM (
    SELECT type, position, launch, at, CASE type WHEN 'retire' THEN data ->> 'outcome' END AS outcome
    FROM ledger.events WHERE run = :run AND rollout = :name AND code IS NULL OFFSET 0
) AS own ORDER BY position DESC LIMIT 1
"""


def why(views: RunViews, name: str, *, rollout: bool = False) -> Row:
    """`name` is taken for a key first, unless `rollout` says otherwise."""
    found = (None if rollout else _of_key(views, name)) or _of_rollout(views, name)
    if found is not None:
        return {"run": views.run, **found}
    if views.about("mode")["mode"] == "archived":
        raise NotRecorded(f"run {views.run!r} is archived: ledger.archives names the file that has its events")
    what = "rollout" if rollout else "key or rollout"
    raise NotRecorded(f"run {views.run!r} has never recorded a {what} {name!r}")


def _of_key(views: RunViews, name: str) -> Row | None:
    key = views.first(_KEY, name=name)
    if key is None:
        return None
    key["holders"] = views.rows(_HOLDERS.format(column="key"), name=name)
    key["holds"] = [hold["name"] for hold in views.holds()]
    key["deletion"] = views.first(_DELETION, name=name)
    return {**key, "explanation": _explain_key(key)}


def _explain_key(key: Row) -> str:
    opening = f"{key['key']} is {key['state']}"
    if key["state"] == "protected":
        return f"{opening}: it is held by {_listed([_holder(each) for each in key['holders']])}."
    ground = _GROUNDS.get(key["reason"], key["reason"])
    if key["state"] == "collectable":
        if key["holds"]:
            return f"{opening}: {ground}. It stays while the run is on hold: {', '.join(map(repr, key['holds']))}."
        return f"{opening}: {ground}, and no checkpoint holds it. It waits for the collector."
    gone = key["deletion"]
    who = f"{gone['role']} on {gone['host']} (process {gone['pid']})"
    because = f"{opening}: {ground} ({gone['ground_event']} at position {gone['ground_position']})."
    if key["state"] == "deleted":
        return f"{because} It was deleted by {who} at {gone['deleted_at']:%Y-%m-%d %H:%M:%S %Z}."
    return (
        f"{because} It was condemned by {who} at {gone['condemned_at']:%Y-%m-%d %H:%M:%S %Z}, and waits for the "
        "collector, which deletes a pack only once all its keys are condemned."
    )


def _holder(holder: Row) -> str:
    if holder["holder"] == "call":
        return f"call {holder['call']!r} of the live rollout {holder['rollout']!r}"
    label = f", {holder['label']!r}" if holder["label"] else ""
    return f"checkpoint {holder['checkpoint']} ({'pinned' if holder['pinned'] else holder['checkpoint_state']}{label})"


def _listed(items: list[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"


def _of_rollout(views: RunViews, name: str) -> Row | None:
    last = views.first(_LAST_EVENT, name=name)
    if last is None:
        return None
    live = views.first(_LIVE, name=name)
    state, reason, sentence = _standing(views, live, last)
    holders = views.rows(_HOLDERS.format(column="rollout"), name=name)
    if checkpoints := [_holder(each) for each in holders if each["holder"] == "checkpoint"]:
        sentence += f" Keys of it are held by {_listed(checkpoints)}."
    return {
        "rollout": name,
        "state": state,
        "reason": reason,
        "holders": holders,
        **(live or {"shard": None, "attempt": None, "complete": None}),
        "calls": views.rows(_CALLS, name=name),
        "keys": views.rows(_KEYS, name=name),
        "explanation": f"Rollout {name!r} {sentence}",
    }


def _standing(views: RunViews, live: Row | None, last: Row) -> tuple[str, str, str]:
    if live and live["complete"]:
        return "live", "complete", f"is complete on shard {live['shard']}, and waits to be trained on and retired."
    if live:
        return "live", "under_way", f"is live on shard {live['shard']}, in attempt {live['attempt']}."
    if last["type"] == "retire":
        where = f"at position {last['position']}, in launch {last['launch']}"
        return "retired", last["outcome"], f"was retired as {last['outcome']} {where}."
    run = views.about("launch, finished")
    if run["finished"] and run["launch"] == last["launch"]:
        return "ended", "finished", "was still live when the run was finished."
    return "ended", "abandoned", f"was last at work in launch {last['launch']}, and is not live in the current one."
