"""Why a key, a pack or a rollout is still here, or what became of it. Each query is a look-up by that name."""

from __future__ import annotations

from collections import Counter
from datetime import datetime, timedelta
from pathlib import PurePosixPath

from prefix_ledger.audit.live.public_views import Row, RunViews
from prefix_ledger.core.durations import as_written
from prefix_ledger.core.errors import NotRecorded
from prefix_ledger.core.once_format import result_name
from prefix_ledger.core.text import counted
from prefix_ledger.stores.pack import pack_writer

_REASONS = {
    "sealed": "its call was sealed, and its terminal row replaced it",
    "restarted": "its call was restarted",
    "superseded": "its attempt was superseded without carry",
    "forgotten": "its rollout was completed without its call",
    "withdrawn": "its rollout was withdrawn",
    "redo_ended": "the redo ended before the weights that made it were rebuilt",
    "retired": "its rollout was retired",
    "abandoned": "a restore went back to a state without it",
    "finished": "the run was finished",
    "checkpoint_gone": "its checkpoint was released or aborted",
    "orphan": "no command ever recorded it",
}
_PACK_FATES = {
    "protected": "The file stays until none of them is needed.",
    "collectable": "It waits for the collector.",
    "condemned": "The collector has yet to delete the file.",
    "deleted": "The collector has deleted the file.",
}
_KEY = "SELECT key, kind, bytes, state, reason, rollout, call FROM ledger.find_keys(:run, :name) WHERE key = :name"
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
# Most deleted keys are indexed only by their rollout.
_DELETION = """
SELECT ground, ground_position, ground_event, ground_at, condemned_position, condemned_at, deleted_position, deleted_at,
    role, host, pid
FROM ledger.deletions WHERE run = :run AND key = :name AND {of_rollout}
"""
_LIVE = "SELECT shard, attempt, complete FROM ledger.rollouts WHERE run = :run AND rollout = :name"
_CALLS = "SELECT call, state, tokens FROM ledger.calls WHERE run = :run AND rollout = :name ORDER BY call"
_KEYS = """
SELECT state, reason, count(*) AS keys, coalesce(sum(bytes), 0) AS bytes
FROM ledger.protection WHERE run = :run AND rollout = :name GROUP BY state, reason ORDER BY state, reason
"""
_KEY_LIST = """
SELECT key, kind, call, state, reason, bytes FROM ledger.protection
WHERE run = :run AND rollout = :name ORDER BY call, key
"""
_IN_PACK = """
SELECT key, kind, rollout, call, state, reason, bytes FROM ledger.find_keys(:run, :name) ORDER BY length(key), key
"""
_CAME_BACK = "SELECT outcome FROM ledger.redo WHERE run = :run AND rollout = :name"
_RETIRED_AT = "SELECT max(at) AS at FROM ledger.key_history(:run, :name) WHERE event = 'retire' AND ground = 'retired'"
_NEXT_ENDING = """
SELECT op FROM ledger.events
WHERE run = :run AND op IN ('restore', 'finish') AND code IS NULL AND position > :after AND NOT answer ? 'forward'
ORDER BY position LIMIT 1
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
    if rollout:
        found = _of_rollout(views, name)
    else:
        found = _of_key(views, name) or _of_rollout(views, name) or _of_pack(views, name)
    if found is not None:
        return {"run": views.run, **found}
    if views.about("mode")["mode"] == "archived":
        raise NotRecorded(f"run {views.run!r} is archived: ledger.archives names the file that has its events")
    if not rollout and (writer := pack_writer(PurePosixPath(name).name)):
        raise NotRecorded(
            f"run {views.run!r} has recorded no key of this pack so far. Do not delete it: shard {writer.shard} "
            f"of launch {writer.launch} writes a pack before recording its keys, and the collector removes a stray one"
        )
    what = "rollout" if rollout else "key or rollout"
    raise NotRecorded(f"run {views.run!r} has never recorded a {what} {name!r}")


def _of_key(views: RunViews, name: str) -> Row | None:
    key = views.first(_KEY, name=name)
    if key is None:
        return None
    key["holders"] = views.rows(_HOLDERS.format(column="key"), name=name)
    key["holds"] = [hold["name"] for hold in views.holds()]
    key["deletion"] = None
    if key["state"] in ("condemned", "deleted"):
        query = _DELETION.format(of_rollout="rollout IS NULL" if key["rollout"] is None else "rollout = :rollout")
        key["deletion"] = views.first(query, name=name, rollout=key["rollout"])
    key["kept_until"], kept = _kept_key(views, key)
    return {**key, "explanation": _explain_key(key, kept)}


def _kept_key(views: RunViews, key: Row) -> tuple[datetime | None, str]:
    if (key["state"], key["reason"]) != ("collectable", "retired"):
        return None, ""
    return _kept(views, views.rows(_RETIRED_AT, name=key["key"])[0]["at"])


def _kept(views: RunViews, retired_at: datetime | None) -> tuple[datetime | None, str]:
    """If the job's `keep_for` still keeps what was retired at that time, gives until when, and a sentence on it."""
    if retired_at is None:
        return None, ""
    asked = views.about("keep_for, statement_timestamp() AS now")
    if (until := retired_at + timedelta(seconds=asked["keep_for"])) <= asked["now"]:
        return None, ""
    setting = f"keep_for={as_written(asked['keep_for'])}"
    return until, f"It stays until at least {until:%Y-%m-%d %H:%M:%S %Z}, because the job has {setting}."


def _explain_key(key: Row, kept: str) -> str:
    opening = f"{key['key']} is {key['state']}"
    if key["state"] == "protected":
        return f"{opening}: it is held by {_listed([_holder(each) for each in key['holders']])}."
    reason = _REASONS.get(key["reason"], key["reason"])
    if key["state"] == "collectable":
        if key["holds"]:
            return f"{opening}: {reason}. It stays while the run is on hold: {', '.join(map(repr, key['holds']))}."
        return f"{opening}: {reason}, and no checkpoint holds it. {kept or 'It waits for the collector.'}"
    gone = key["deletion"]
    who = f"{gone['role']} on {gone['host']} (process {gone['pid']})"
    because = f"{opening}: {reason} ({gone['ground_event']} at position {gone['ground_position']})."
    if key["state"] == "deleted":
        return f"{because} It was deleted by {who} at {gone['deleted_at']:%Y-%m-%d %H:%M:%S %Z}."
    return (
        f"{because} It was condemned by {who} at {gone['condemned_at']:%Y-%m-%d %H:%M:%S %Z}, and waits for the "
        "collector, which deletes a pack only once all its keys are condemned."
    )


def _of_pack(views: RunViews, path: str) -> Row | None:
    """A pack is one file, which stays whole until all its keys are condemned."""
    name = PurePosixPath(path).name
    keys = views.rows(_IN_PACK, name=name) if pack_writer(name) else []
    if not keys:
        return None
    states = Counter(key["state"] for key in keys)
    state = next(state for state in _PACK_FATES if states[state])
    tally = _listed([f"{states[each]:,} {each}" for each in _PACK_FATES if states[each]])
    fate = _PACK_FATES[state]
    if state == "collectable":  # each costs a query, and the last to be recorded is the likeliest to be kept
        retired = [key for key in keys if (key["state"], key["reason"]) == ("collectable", "retired")]
        fate = (retired and _kept_key(views, retired[-1])[1]) or fate
    explanation = f"{name} is {state}: it is a pack of {counted(len(keys), 'key')} ({tally}). {fate}"
    if state == "collectable" and (holds := views.holds()):
        explanation += f" The run is on hold: {', '.join(repr(hold['name']) for hold in holds)}."
    return {"pack": name, "state": state, "key_list": keys, "explanation": explanation}


def _holder(holder: Row) -> str:
    if holder["holder"] == "redo_log":
        return "the redo log (until the next checkpoint is committed)"
    if holder["holder"] == "call":
        result = result_name(holder["call"])
        call = f"call {holder['call']!r}" if result is None else f"the result {result!r}"
        return f"{call} of the live rollout {holder['rollout']!r}"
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
    if came_back := views.first(_CAME_BACK, name=name):
        sentence += f" It had been retired as {came_back['outcome']}, and came back from the redo log."
    if others := [_holder(each) for each in holders if each["holder"] != "call"]:
        sentence += f" Keys of it are held by {_listed(others)}."
    calls, keys = views.rows(_CALLS, name=name), views.rows(_KEYS, name=name)
    is_stored = any(each["state"] in ("protected", "collectable") for each in keys)
    kept_until, kept = _kept(views, last["at"] if state == "retired" and is_stored else None)
    return {
        "rollout": name,
        "state": state,
        "reason": reason,
        "holders": holders,
        **(live or {"shard": None, "attempt": None, "complete": None}),
        "calls": [call for call in calls if result_name(call["call"]) is None],
        "results": [result for call in calls if (result := result_name(call["call"])) is not None],
        "keys": keys,
        "kept_until": kept_until,
        "key_list": views.rows(_KEY_LIST, name=name),
        "explanation": f"Rollout {name!r} {sentence} {kept}".rstrip(),
    }


def _standing(views: RunViews, live: Row | None, last: Row) -> tuple[str, str, str]:
    if live and live["complete"]:
        return "live", "complete", f"is complete on shard {live['shard']}, and waits to be trained on and retired."
    if live:
        return "live", "under_way", f"is live on shard {live['shard']}, in attempt {live['attempt']}."
    where = f"at position {last['position']}, in launch {last['launch']}"
    if last["type"] == "withdraw":
        return "ended", "withdrawn", f"was withdrawn {where}. Its name can be admitted again."
    if last["type"] == "retire":
        return "retired", last["outcome"], f"was retired as {last['outcome']} {where}."
    if views.about("finished")["finished"] and views.first(_NEXT_ENDING, after=last["position"]) == {"op": "finish"}:
        return "ended", "finished", "was still live when the run was finished."
    return "ended", "abandoned", f"was last at work in launch {last['launch']}, and is not live in the current one."
