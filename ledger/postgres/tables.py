"""The private tables that are queried or projected through SQLAlchemy. `migrations/schema.sql` has them all.

A projection's columns, after `run`, are the fields of its class in `core.state`, in order.
"""

from __future__ import annotations

from typing import Any

from sqlalchemy import (
    ARRAY,
    JSON,
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Double,
    Identity,
    Integer,
    LargeBinary,
    MetaData,
    SmallInteger,
    Table,
    Text,
    Uuid,
)
from sqlalchemy.types import TypeEngine

SCHEMA = "ledger_state"
metadata = MetaData(schema=SCHEMA)

_NUMBER = BigInteger()
_NUMBERS = ARRAY(BigInteger())
_NAME = Text(collation="C")
_TEXT = Text()
_FLAG = Boolean()
_JSON = JSON()
_TIME = DateTime(timezone=True)


def _key(name: str, kind: TypeEngine[Any]) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def _required(name: str, kind: TypeEngine[Any]) -> Column[Any]:
    return Column(name, kind, nullable=False)


def _of_a_run(name: str, *columns: Column[Any]) -> Table:
    return Table(name, metadata, _key("run", Integer()), *columns)


runs = Table(
    "runs",
    metadata,
    Column("id", Integer, Identity(always=True), primary_key=True),
    Column("name", _NAME, nullable=False, unique=True),
    _required("uid", Uuid(as_uuid=False)),  # marks the run's folder in the store
    _required("mode", _TEXT),  # only a `live` run takes commands; the others are `imported` and `archived`
    _required("launch", _NUMBER),
    _required("finished", _FLAG),
    Column("keep", _NUMBER),
    Column("store", _TEXT),
    Column("head", _NUMBER),
    Column("open", _NUMBER),
    _required("last_checkpoint", _NUMBER),
    _required("newest_weights", _NUMBER),
    _required("lineage", _NUMBERS),
    Column("redo_from", _NUMBER),
    Column("forwarded_at", _NUMBER),
)

# A run's position is its last event's. A counter in `runs` would pile up row versions behind any long audit query.
events = _of_a_run(
    "events",
    _required("version", Integer()),
    _key("position", _NUMBER),
    _required("at", _TIME),
    _required("writer", _NUMBER),
    _required("launch", _NUMBER),
    _required("op", _NAME),
    Column("code", _NAME),  # a refusal's
    Column("rollout", _NAME),
    Column("call", _NAME),
    Column("id", _NAME),
    Column("data", _JSON),  # the command's other fields
    Column("answer", _JSON),
    # A cut of a flush has these in place of the last three. The view `whole_events` gives those back.
    Column("cut_digest", LargeBinary()),
    Column("cut_nth", SmallInteger()),
    *(Column(f"cut_{name}", Integer()) for name in ("attempt", "offset", "tokens", "bytes", "weights")),
)

shards = _of_a_run(
    "shards",
    _key("shard", _NAME),
    _required("active", _FLAG),
    _required("incarnation", _NUMBER),
    Column("joined", _NUMBER),
)

rollouts = _of_a_run(
    "rollouts",
    _key("rollout", _NAME),
    _required("shard", _NAME),
    _required("attempt", _NUMBER),
    _required("admitted", _NUMBER),
    Column("completed", _NUMBER),
    Column("redo_position", _NUMBER),
    Column("redo_outcome", _TEXT),
    Column("redo_batch", _NUMBER),
)

retired = _of_a_run("retired", _key("rollout", _NAME), _key("position", _NUMBER))

# The redo log is the rows after `runs.redo_from`. No row is ever changed, so trimming it writes nothing here.
redo_entries = _of_a_run(
    "redo_entries",
    _key("retired", _NUMBER),
    _required("rollout", _NAME),
    _required("shard", _NAME),
    _required("attempt", _NUMBER),
    _required("admitted", _NUMBER),
    Column("completed", _NUMBER),
    _required("redo_position", _NUMBER),
    _required("redo_outcome", _TEXT),
    Column("redo_batch", _NUMBER),
)

claims = _of_a_run(
    "claims",
    _key("rollout", _NAME),
    _key("call", _NAME),
    _required("admission", _TEXT),
    _required("prompt_tokens", _NUMBER),
    _required("max_tokens", _NUMBER),
    _required("holder", _NUMBER),
    Column("consumed", _NUMBER),
    _required("unsealed", _FLAG),
)

# Condemning moves a row from `keys` to `tombstones`, so this table follows the live state and not the run's age.
keys = _of_a_run(
    "keys",
    _key("key", _NAME),
    _required("kind", _TEXT),
    _required("digest", _TEXT),
    _required("recorded", _NUMBER),
    _required("born", _NUMBER),
    Column("rollout", _NAME),
    Column("call", _NAME),
    _required("attempt", _NUMBER),
    _required("tokens", _NUMBER),
    _required("weight_version", _NUMBER),
    Column("bytes", _NUMBER),
    _required("admission", _TEXT),
    _required("prompt_tokens", _NUMBER),
    _required("max_tokens", _NUMBER),
    Column("ending", _JSON),
    Column("checkpoint", _NUMBER),
    Column("died", _NUMBER),
    Column("ground", _TEXT),
    Column("earlier", _NUMBERS),
)

tombstones = _of_a_run(
    "tombstones",
    _key("key", _NAME),
    _required("kind", _TEXT),
    Column("ground", _TEXT),
    _required("condemned", _NUMBER),
    Column("rollout", _NAME),
    Column("call", _NAME),
    Column("checkpoint", _NUMBER),
    Column("bytes", _NUMBER),
    Column("recorded", _NUMBER),
    Column("died", _NUMBER),
)

# Sets of keys, as in `core.key_sets`. With these a deleted pack costs one row, and no tombstone is ever rewritten.
undeleted = _of_a_run("undeleted", _key("stem", _NAME), _required("bitmap", LargeBinary()))
deletions = _of_a_run("deletions", _key("stem", _NAME), _key("position", _NUMBER), _required("bitmap", LargeBinary()))

checkpoints = _of_a_run(
    "checkpoints",
    _key("checkpoint", _NUMBER),
    _required("launch", _NUMBER),
    Column("label", _NAME),
    _required("weight_version", _NUMBER),
    Column("meta", _JSON),
    Column("parent", _NUMBER),
    _required("prepared", _NUMBER),
    _required("lineage", _NUMBERS),
    _required("state", _TEXT),
    _required("pinned", _FLAG),
    Column("committed", _NUMBER),
    Column("ended", _NUMBER),
)

fragments = _of_a_run(
    "fragments",
    _key("checkpoint", _NUMBER),
    _key("shard", _NAME),
    Column("position", _NUMBER),
    Column("digest", _TEXT),
    Column("state_key", _NAME),
    Column("state_digest", _TEXT),
)

captures = _of_a_run(
    "captures",
    _key("rollout", _NAME),
    _key("checkpoint", _NUMBER),
    _required("at", _NUMBER),
    _required("shard", _NAME),
    _required("attempt", _NUMBER),
    _required("admitted", _NUMBER),
    Column("completed", _NUMBER),
)

holds = _of_a_run("holds", _key("name", _NAME), _required("position", _NUMBER))

# An observation, not a projection: no event gives it, and no rule reads it.
marked_stores = _of_a_run("marked_stores")  # runs whose folder is known to bear their mark

# An observation too: each host's latest pass of the collector.
collectors = _of_a_run(
    "collectors",
    _key("host", _NAME),
    _required("pid", Integer()),
    _required("passed", _TIME),
    Column("error", _TEXT),
    _required("terminal_missing", _NUMBER),
)

# And the minimum ages that collectors have announced, for one run's name or, under '', for all.
min_ages = Table(
    "min_ages",
    metadata,
    _key("run_name", _NAME),
    _key("seconds", Double()),
    _required("host", _TEXT),
    _required("lapses", _TIME),
)
