"""What a running job reads. Each query costs by the live state, and not by the run's age."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import ARRAY, BigInteger, ColumnElement, Connection, Text, any_, bindparam, func, literal, select

from prefix_ledger.core.errors import StaleLaunch
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.tables import (
    captures,
    checkpoints,
    events,
    fragments,
    keys,
    retired,
    rollouts,
    runs,
    shards,
)

Rows = Sequence[Any]

_RUN = bindparam("run", type_=BigInteger)
_SHARD = bindparam("shard", type_=Text)
_NAMES = any_(bindparam("names", type_=ARRAY(Text)))
_CHECKPOINT = bindparam("checkpoint", type_=BigInteger)


def _of_event(position: ColumnElement[Any], value: ColumnElement[Any]) -> ColumnElement[Any]:
    """A subquery and not a join, so that it is always one look-up in the log."""
    return select(value).where(events.c.run == _RUN, events.c.position == position).scalar_subquery()


def _meta_of(position: ColumnElement[Any]) -> ColumnElement[Any]:
    return _of_event(position, events.c.data["meta"])


_AWAITED = (
    select(checkpoints.c.checkpoint, checkpoints.c.weight_version, checkpoints.c.prepared)
    .join(fragments, (fragments.c.run == checkpoints.c.run) & (fragments.c.checkpoint == checkpoints.c.checkpoint))
    .where(checkpoints.c.run == _RUN, checkpoints.c.checkpoint == runs.c.open)
    .where(fragments.c.shard == _SHARD, fragments.c.position.is_(None))
    .lateral()
)
_STANDING = (
    select(
        runs.c.launch,
        runs.c.finished,
        select(shards.c.incarnation).where(shards.c.run == _RUN, shards.c.shard == _SHARD).label("incarnation"),
        _AWAITED.c.checkpoint,
        _AWAITED.c.weight_version,
        _of_event(_AWAITED.c.prepared, events.c.data["last"]).label("last"),
    )
    .outerjoin_from(runs, _AWAITED, literal(True))
    .where(runs.c.id == _RUN)
)
_COUNT_SHARDS = select(func.count()).where(shards.c.run == _RUN, shards.c.active)
_NOTE_CONTACT = """
INSERT INTO ledger_state.contacts (run, shard, at) VALUES (:run, :shard, statement_timestamp())
ON CONFLICT (run, shard) DO UPDATE SET at = excluded.at
"""
_HEARD_WITHIN = """
SELECT shard FROM ledger_state.contacts
WHERE run = :run AND at > statement_timestamp() - make_interval(secs => :seconds)
"""
_LAUNCH = select(runs.c.launch).where(runs.c.id == _RUN)
_LIVE = select(*rollouts.c["rollout", "shard", "attempt", "admitted"]).where(rollouts.c.run == _RUN)
_LIVE = _LIVE.order_by(rollouts.c.admitted)
_DETAILS = (
    _LIVE.add_columns(_meta_of(rollouts.c.admitted).label("meta"))
    .add_columns(_of_event(rollouts.c.completed, events.c.data).label("completion"))
    .where(rollouts.c.rollout == _NAMES)
)
_ANY_LIVE = _LIVE.where(rollouts.c.rollout == _NAMES)
_LIVE_KEYS = (keys.c.run == _RUN, keys.c.rollout == _NAMES, keys.c.died.is_(None))
_TERMINAL_ROWS = (
    select(*keys.c["rollout", "call", "key", "tokens", "digest", "ending", "admission", "prompt_tokens"])
    .add_columns(keys.c.weight_version, keys.c.recorded)
    .where(*_LIVE_KEYS, keys.c.kind == "terminal")
    .order_by(keys.c.recorded)
)
_CALLS_WITH_PAYLOADS = (
    select(keys.c.rollout, keys.c.call, func.bool_or(keys.c.kind == "terminal").label("sealed"))
    .where(*_LIVE_KEYS)
    .group_by(keys.c.rollout, keys.c.call)
    .order_by(func.max(keys.c.recorded))
)
_CHECKPOINTS = (
    select(*checkpoints.c["checkpoint", "label", "weight_version", "meta", "state"])
    .where(checkpoints.c.run == _RUN)
    .order_by(checkpoints.c.checkpoint)
)
_FRAGMENTS = (
    select(*fragments.c["shard", "position", "state_key", "state_digest"])
    .add_columns(_of_event(fragments.c.position, events.c.answer["report"]).label("report"))
    .where(fragments.c.run == _RUN, fragments.c.checkpoint == _CHECKPOINT)
    .order_by(fragments.c.shard)
)
# The `+ 0` rules out the index by checkpoint, with which each rollout would read all of the checkpoint's captures.
_FORMER_HOME = select(captures.c.shard).where(
    captures.c.run == _RUN, captures.c.rollout == rollouts.c.rollout, captures.c.checkpoint + 0 == _CHECKPOINT
)

_LAUNCHED = select(runs.c.lineage[func.cardinality(runs.c.lineage)]).where(runs.c.id == _RUN).scalar_subquery()
# These go from each live rollout to its own rows. OFFSET 0 keeps the planner from reading all of the run's instead.
_LIVE_CALLS = """
ledger_state.rollouts AS o, LATERAL (
    SELECT call, max(tokens) AS tokens, max(weight_version) AS weight_version
    FROM ledger_state.keys WHERE run = o.run AND rollout = o.rollout AND died IS NULL GROUP BY call
) AS c
"""
_KEPT = f"""
SELECT count(DISTINCT o.rollout), CAST(coalesce(sum(c.tokens), 0) AS bigint) FROM {_LIVE_CALLS}
WHERE o.run = :run AND c.tokens > 0
"""
# From each rollout's admission, or the last restore before its newest payload, to that payload. Overlaps count once.
_SECONDS_TO_GENERATE = """
SELECT coalesce(sum(extract(epoch FROM
    (SELECT at FROM ledger_state.events WHERE run = :run AND position = upper(span))
    - (SELECT at FROM ledger_state.events WHERE run = :run AND position = lower(span)))), 0)
FROM unnest((
    SELECT range_agg(int8range(greatest(o.admitted, launches[width_bucket(k.last, launches)]), k.last))
    FROM (SELECT array_agg(position ORDER BY position) AS launches FROM ledger_state.events
            WHERE run = :run AND op IN ('start', 'restore') AND code IS NULL) AS l,
        ledger_state.rollouts AS o,
        LATERAL (SELECT max(recorded) AS last FROM ledger_state.keys
            WHERE run = o.run AND rollout = o.rollout AND died IS NULL AND tokens > 0) AS k
    WHERE o.run = :run AND k.last IS NOT NULL
)) AS span
"""
_LAUNCHES = """
SELECT launch, position, CAST(answer ->> 'checkpoint' AS bigint) AS checkpoint,
    CASE WHEN launch >= :first THEN data -> 'meta' END AS meta
FROM ledger_state.events WHERE run = :run AND op IN ('start', 'restore') AND code IS NULL ORDER BY position
"""
_HAS_WORK = """
SELECT EXISTS (SELECT FROM ledger_state.rollouts WHERE run = :run)
    OR EXISTS (SELECT FROM ledger_state.redo_entries WHERE run = :run AND retired > r.redo_from)
FROM ledger_state.runs AS r WHERE id = :run
"""


class RunQueries:
    def __init__(self, database: Database, run: int) -> None:
        self._database, self._run = database, run

    def _rows(self, query: Any, **parameters: object) -> Rows:
        return self._database.rows(query, {"run": self._run, **parameters})

    def _own_row(self, query: Any, **parameters: object) -> Any:
        if not (found := self._rows(query, **parameters)):
            raise StaleLaunch("the run has been removed")
        return found[0]

    def _in_one_snapshot(self, *queries: Any, **parameters: object) -> list[Rows]:
        def read(connection: Connection) -> list[Rows]:
            return [connection.execute(query, {"run": self._run, **parameters}).all() for query in queries]

        return self._database.read(read)


class JobQueries(RunQueries):
    def meta(self) -> Any:
        return self._rows(select(_meta_of(literal(1))))[0][0]

    def launches(self, metas_from: int = 1) -> Rows:
        """The `start` or `restore` that opened each launch. A `meta` can be large, so earlier ones' are left out."""
        return self._rows(_LAUNCHES, first=metas_from)

    def has_work(self) -> bool:
        """Whether any rollout is live or in the redo log."""
        return bool(self._rows(_HAS_WORK)[0][0])

    def kept(self) -> tuple[int, int]:
        """How many live rollouts have durable tokens, and how many tokens those are."""
        [(count, tokens)] = self._rows(_KEPT)
        return count, tokens

    def seconds_to_generate(self) -> float:
        """An estimate, for the tokens that `kept` counts."""
        return max(float(self._rows(_SECONDS_TO_GENERATE)[0][0]), 0.0)

    def shards(self) -> list[str]:
        query = select(shards.c.shard).where(shards.c.run == _RUN, shards.c.active).order_by(shards.c.shard)
        return [shard for (shard,) in self._rows(query)]

    def count_shards(self) -> int:
        return int(self._rows(_COUNT_SHARDS)[0][0])

    def shard_status(self, shard: str) -> Any:
        """The run's launch, the shard's latest incarnation, and the checkpoint that awaits its fragment, if any."""
        return self._own_row(_STANDING, shard=shard)

    def note_contact(self, shard: str) -> None:
        self._rows(_NOTE_CONTACT, shard=shard)

    def heard_within(self, seconds: float) -> set[str]:
        return {shard for (shard,) in self._rows(_HEARD_WITHIN, seconds=seconds)}

    def live(self, *, complete: bool | None = None, shard: str | None = None) -> Rows:
        """In the order of their admission."""
        query = _LIVE if shard is None else _LIVE.where(rollouts.c.shard == shard)
        if complete is not None:
            query = query.where(rollouts.c.completed.is_not(None) if complete else rollouts.c.completed.is_(None))
        return self._rows(query)

    def launch(self) -> int:
        return int(self._own_row(_LAUNCH)[0])

    def retired(self, names: Collection[str]) -> set[str]:
        lineage = select(runs.c.lineage).where(runs.c.id == _RUN).scalar_subquery()
        in_lineage = func.width_bucket(retired.c.position, lineage) % 2 == 1
        query = select(retired.c.rollout).where(retired.c.run == _RUN, retired.c.rollout == _NAMES)
        return {name for (name,) in self._rows(query.where(in_lineage), names=list(names))}

    def admitted(self, names: Collection[str], *, in_an_earlier_launch: bool) -> set[str]:
        query = select(rollouts.c.rollout).where(rollouts.c.run == _RUN, rollouts.c.rollout == _NAMES)
        if in_an_earlier_launch:
            query = query.where(rollouts.c.admitted < _LAUNCHED)
        return {name for (name,) in self._rows(query, names=list(names))}

    def rollouts_and_calls(self, names: Collection[str]) -> list[Rows]:
        """The rollouts, and those of their calls that have a payload, in the order of their newest."""
        if not self._rows(_ANY_LIVE, names=list(names)):  # as for new names, which then cost one round trip, not four
            return [[], []]
        return self._in_one_snapshot(_DETAILS, _CALLS_WITH_PAYLOADS, names=list(names))

    def rollouts_and_terminal_rows(self, names: Collection[str]) -> list[Rows]:
        return self._in_one_snapshot(_DETAILS, _TERMINAL_ROWS, names=list(names))

    def first_asked(self, rollout: str, call: str, admission: str) -> Any:
        """The fields of the `begin` that gave a call this admission digest."""
        query = select(events.c.data).where(events.c.run == _RUN, events.c.rollout == rollout, events.c.call == call)
        begins = self._rows(query.where(events.c.op == "begin", events.c.code.is_(None)))
        return next((data for (data,) in begins if data["admission"] == admission), None)

    def checkpoints(self, numbers: Collection[int]) -> Rows:
        return self._rows(_CHECKPOINTS.where(checkpoints.c.checkpoint.in_(numbers))) if numbers else []

    def retained_checkpoints(self) -> Rows:
        return self._rows(_CHECKPOINTS.where(checkpoints.c.ended.is_(None)))

    def last_committed_checkpoint(self) -> Rows:
        newest_first = _CHECKPOINTS.order_by(None).order_by(checkpoints.c.checkpoint.desc())
        return self._rows(newest_first.where(checkpoints.c.committed.is_not(None)).limit(1))

    def fragments(self, checkpoint: int) -> Rows:
        return self._rows(_FRAGMENTS, checkpoint=checkpoint)

    def former_homes(self, checkpoint: int, shard: str) -> set[str]:
        """Where the checkpoint had the rollouts that are now this shard's."""
        query = select(_FORMER_HOME.scalar_subquery()).where(rollouts.c.run == _RUN, rollouts.c.shard == _SHARD)
        return {home for (home,) in self._rows(query.distinct(), checkpoint=checkpoint, shard=shard) if home}
