"""What a job reads to compare its learning with that of earlier launches."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from sqlalchemy import text

from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.queries.client import Rows, RunQueries

SET_ASIDE = "prefix-ledger-set-aside"  # the label of a checkpoint that keeps the work of other first weights

# These go from each live rollout to its own rows. OFFSET 0 keeps the planner from reading all of the run's instead.
_UNDONE_RETIREMENTS = """
SELECT o.rollout, r.position, e.launch, e.data ->> 'outcome' AS outcome, CAST(e.data ->> 'batch' AS bigint) AS batch,
    e.data -> 'evidence' AS evidence
FROM ledger_state.rollouts AS o,
    LATERAL (SELECT position FROM ledger_state.retired
        WHERE run = o.run AND rollout = o.rollout AND position >= o.redo_position OFFSET 0) AS r,
    LATERAL (SELECT launch, data FROM ledger_state.events WHERE run = o.run AND position = r.position OFFSET 0) AS e
WHERE o.run = :run AND o.redo_position IS NOT NULL ORDER BY r.position
"""
_OWN_KEYS = "ledger_state.keys AS k WHERE k.run = o.run AND k.rollout = o.rollout AND k.died IS NULL"
_OWN_EVENTS = "ledger_state.events AS e WHERE e.run = o.run AND e.rollout = o.rollout AND e.code IS NULL"
_NAMED = "o.rollout = ANY (CAST(:names AS text[]))"
_COMPLETION = "ledger_state.events WHERE run = o.run AND position = o.completed"
_CONTENTS = f"""
SELECT o.rollout, o.attempt, o.completed IS NOT NULL AS complete, (SELECT data -> 'meta' FROM {_COMPLETION}) AS meta,
    (SELECT json_object_agg(call, digest) FROM (
        SELECT DISTINCT ON (k.call) k.call, k.digest FROM {_OWN_KEYS} ORDER BY k.call, k.recorded DESC
    ) AS ends) AS calls
FROM ledger_state.rollouts AS o WHERE o.run = :run AND {_NAMED}
"""
_WAITING = f"SELECT rollout FROM ledger_state.rollouts AS o WHERE run = :run AND {_NAMED} AND redo_position IS NOT NULL"
_NEWEST_VERSION = f"""
SELECT coalesce(greatest(
    (SELECT weight_version FROM ledger_state.checkpoints WHERE run = r.id AND checkpoint = r.head),
    (SELECT max((SELECT max(k.weight_version) FROM {_OWN_KEYS} AND k.recorded < :position))
        FROM ledger_state.rollouts AS o WHERE o.run = r.id)
), 0) FROM ledger_state.runs AS r WHERE id = :run
"""
# A launch has the weights that learned from a batch only once it has retired that batch itself.
_AFTER_THE_SAME_RETIRE = """
SELECT FROM ledger_state.events AS step, ledger_state.events AS again
WHERE step.run = :run AND step.position = :position AND again.run = :run AND again.rollout = step.rollout
    AND again.op = 'retire' AND again.code IS NULL AND again.launch = e.launch
    AND again.position >= :position AND again.position < e.position
"""
_LATER_CALLS = f"""
SELECT o.rollout, c.call, c.weight_version FROM ledger_state.rollouts AS o, LATERAL (
    SELECT k.call, max(k.weight_version) AS weight_version, max(k.recorded) AS recorded FROM {_OWN_KEYS}
        AND k.tokens > 0 AND k.recorded < (SELECT forwarded_at FROM ledger_state.runs WHERE id = :run)
    GROUP BY k.call
) AS c
WHERE o.run = :run AND CASE
    WHEN c.weight_version > :version THEN true
    WHEN c.weight_version = 0 AND c.recorded > :position THEN EXISTS (
        SELECT FROM {_OWN_EVENTS} AND e.op = 'begin' AND e.call = c.call AND e.data -> 'meta' ->> 'unversioned' = 'true'
        OFFSET 0) AND EXISTS (
        SELECT FROM {_OWN_EVENTS} AND e.op IN ('cut', 'seal') AND e.call = c.call
            AND EXISTS ({_AFTER_THE_SAME_RETIRE} OFFSET 0) OFFSET 0)
    END
"""
_BEGUN_BEFORE = """
SELECT coalesce(max(position) < :position, false) FROM ledger_state.events
WHERE run = :run AND rollout = :rollout AND call = :call AND op = 'begin' AND code IS NULL
"""
_RESTARTED_SINCE = """
SELECT coalesce(max(position) FILTER (WHERE call = ANY (CAST(:others AS text[])) AND data -> 'restart' IS NOT NULL)
    > max(position) FILTER (WHERE call = :call), false)
FROM ledger_state.events WHERE run = :run AND rollout = :rollout AND op = 'begin' AND code IS NULL
"""
_ORDER_BEFORE_RESTARTS = f"""
SELECT o.rollout, b.calls FROM ledger_state.rollouts AS o, LATERAL (
    SELECT array_agg(call ORDER BY first) AS calls, bool_or(restarted) AS restarted FROM (
        SELECT e.call, min(e.position) AS first, bool_or(e.data -> 'restart' IS NOT NULL) AS restarted
        FROM {_OWN_EVENTS} AND e.op = 'begin' AND e.position > o.admitted GROUP BY e.call
    ) AS begun
) AS b WHERE o.run = :run AND {_NAMED} AND b.restarted
"""
_COMPLETE = f"""
SELECT o.rollout, o.attempt, o.completed, (SELECT data -> 'meta' IS NOT NULL FROM {_COMPLETION}) AS has_meta,
    (SELECT json_agg(json_build_array(call, recorded) ORDER BY place) FROM (
        SELECT k.call, k.recorded, CASE WHEN k.tokens = 0 THEN k.recorded ELSE (
            SELECT min(e.position) FROM {_OWN_EVENTS} AND e.op = 'begin' AND e.call = k.call AND e.position > o.admitted
        ) END AS place FROM {_OWN_KEYS}
    ) AS placed) AS calls
FROM ledger_state.rollouts AS o WHERE o.run = :run AND o.completed IS NOT NULL
"""
_EMPTIED = f"""
SELECT o.rollout, o.attempt FROM ledger_state.rollouts AS o
WHERE o.run = :run AND o.completed IS NULL AND o.redo_position IS NULL AND NOT {_NAMED} AND CASE
    WHEN NOT EXISTS (SELECT FROM {_OWN_KEYS} AND k.tokens > 0 OFFSET 0)
    THEN EXISTS (SELECT FROM {_OWN_EVENTS} AND e.op IN ('cut', 'seal') AND e.call NOT LIKE '%#once-%' OFFSET 0)
    END
"""
_UNSAVED = """
SELECT count(*) FROM ledger_state.runs AS r, LATERAL (
    SELECT FROM ledger_state.redo_entries WHERE run = r.id AND retired > r.redo_from AND redo_outcome = 'trained'
    UNION ALL SELECT FROM ledger_state.rollouts WHERE run = r.id AND redo_outcome = 'trained'
) AS trained WHERE r.id = :run
"""
_PREPARATION = """
SELECT e.position, e.data -> 'evidence' AS evidence FROM ledger_state.checkpoints AS c, ledger_state.events AS e
WHERE c.run = :run AND c.checkpoint = :checkpoint AND e.run = :run AND e.position = c.prepared
"""
_HAS_SAVED = f"""
SELECT EXISTS (SELECT FROM ledger_state.checkpoints AS c WHERE c.run = :run AND c.weight_version = :version
    AND c.label IS DISTINCT FROM '{SET_ASIDE}' AND NOT EXISTS (SELECT FROM ledger_state.fragments
        WHERE run = c.run AND checkpoint = c.checkpoint AND position IS NULL))
"""
_OTHER_SAVES = f"""
SELECT e.data -> 'evidence' ->> 'sketch' AS sketch
FROM ledger_state.checkpoints AS c
JOIN ledger_state.checkpoints AS other
    ON other.run = c.run AND other.weight_version = c.weight_version AND other.checkpoint < c.checkpoint
JOIN ledger_state.events AS e ON e.run = c.run AND e.position = other.prepared
WHERE c.run = :run AND c.checkpoint = :checkpoint AND other.label IS DISTINCT FROM '{SET_ASIDE}'
    AND other.state IN ('committed', 'released')
    AND EXISTS (SELECT FROM ledger_state.events
        WHERE run = c.run AND position BETWEEN other.prepared AND c.prepared AND op = 'restore' AND code IS NULL
            AND coalesce(CAST(answer ->> 'weight_version' AS bigint), -1) < c.weight_version)
ORDER BY other.checkpoint
"""
_ABORTED_SAVE = """
SELECT c.checkpoint, c.launch, c.prepared, c.weight_version, c.label, c.meta
FROM ledger_state.runs AS r JOIN ledger_state.checkpoints AS c ON c.run = r.id AND c.checkpoint > coalesce(r.head, 0)
WHERE r.id = :run AND c.state = 'aborted' AND c.weight_version = :version AND r.redo_from IS NOT NULL
    AND NOT EXISTS (SELECT FROM ledger_state.fragments
        WHERE run = r.id AND checkpoint = c.checkpoint AND (position IS NULL OR state_key IS NOT NULL))
    AND NOT EXISTS (SELECT FROM ledger_state.events
        WHERE run = r.id AND position > c.prepared AND code IS NULL
            AND op IN ('end_redo', 'commit', 'finish', 'restore') AND answer -> 'forward' IS NULL)
ORDER BY c.checkpoint DESC LIMIT 1
"""
_RETIREMENTS = """
SELECT rollout, data FROM ledger_state.events
WHERE run = :run AND position > :position AND launch = :launch AND op = 'retire' AND code IS NULL ORDER BY position
"""


def retirements_after(database: Database, run: int, position: int, launch: int) -> list[dict[str, Any]]:
    """The fields of each `retire` that this launch sent after the position."""
    rows = database.rows(text(_RETIREMENTS).bindparams(run=run, position=position, launch=launch))
    return [
        {"rollout": name} | {each: data.get(each) for each in ("outcome", "batch", "evidence")} for name, data in rows
    ]


class RedoQueries(RunQueries):
    def undone_retirements(self) -> Rows:
        """Each `retire` that going forward undid, of the rollouts that are still live, oldest first."""
        return self._rows(_UNDONE_RETIREMENTS)

    def contents(self, names: Collection[str]) -> Rows:
        """Of each live one: its attempt, how it was completed, and the digest at the end of each call and result."""
        return self._rows(_CONTENTS, names=list(names))

    def waiting(self, names: Collection[str]) -> set[str]:
        """Those of these that came back from the redo log, and are yet to be retired again."""
        return {name for (name,) in self._rows(_WAITING, names=list(names))}

    def newest_version_before(self, position: int) -> int:
        """Of the head, and of the live payloads that were recorded before this position."""
        return int(self._rows(_NEWEST_VERSION, position=position)[0][0])

    def later_calls(self, version: int, position: int, names: Collection[str] | None = None) -> Rows:
        """Those that came forward with newer tokens or, if they gave no version, with tokens after this `retire`."""
        if names is None:
            return self._rows(_LATER_CALLS, version=version, position=position)
        return self._rows(f"{_LATER_CALLS} AND {_NAMED}", version=version, position=position, names=list(names))

    def was_begun_before(self, rollout: str, call: str, position: int) -> bool:
        return bool(self._rows(_BEGUN_BEFORE, rollout=rollout, call=call, position=position)[0][0])

    def any_restarted_since(self, rollout: str, call: str, others: Collection[str]) -> bool:
        """Whether any of these other calls has been started afresh since this one was begun."""
        return bool(self._rows(_RESTARTED_SINCE, rollout=rollout, call=call, others=list(others))[0][0])

    def order_before_restarts(self, names: Collection[str]) -> dict[str, list[str]]:
        """For those of these rollouts in which a call has started afresh: the order in which its calls first began."""
        return {row.rollout: row.calls for row in self._rows(_ORDER_BEFORE_RESTARTS, names=list(names))}

    def complete_rollouts(self) -> Rows:
        """Each with the positions of its completion and of its calls, oldest first.

        A model call counts as old as its first `begin`, so generating it again does not put it behind its reward.
        """
        return self._rows(_COMPLETE)

    def emptied(self, but: Collection[str]) -> Rows:
        """The live rollouts that have had tokens and have none now."""
        return self._rows(_EMPTIED, names=list(but))

    def count_unsaved(self) -> int:
        """How many rollouts were trained on after the head was prepared."""
        return int(self._rows(_UNSAVED)[0][0])

    def preparation(self, checkpoint: int) -> Any:
        """The position and the evidence of its `prepare`."""
        return self._own_row(_PREPARATION, checkpoint=checkpoint)

    def has_heard_of(self, version: int) -> bool:
        """Whether a checkpoint of this version ever had all its fragments, as it has before its weights are saved."""
        return bool(self._rows(_HAS_SAVED, version=version)[0][0])

    def other_saves(self, checkpoint: int) -> list[str | None]:
        """The sketch of each save of the same version that the job made before it went back to older weights."""
        return [sketch for (sketch,) in self._rows(_OTHER_SAVES, checkpoint=checkpoint)]

    def aborted_save(self, version: int) -> Any:
        """The newest checkpoint of this version that lacked only its commit, and that the redo log can rebuild."""
        return next(iter(self._rows(_ABORTED_SAVE, version=version)), None)
