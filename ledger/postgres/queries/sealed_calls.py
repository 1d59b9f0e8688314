"""The sealed calls of live rollouts, for an adapter that keeps its own records in their `meta`."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import ARRAY, BigInteger, Connection, Text, any_, bindparam, case, or_, select

from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.tables import keys, rollouts

Rows = Sequence[Any]

_RUN = bindparam("run", type_=BigInteger)
_ROLLOUTS = any_(bindparam("rollouts", type_=ARRAY(Text)))
_META = keys.c.ending["meta"]
_SEALED = (
    select(keys.c.rollout, keys.c.call)
    .where(keys.c.run == _RUN, keys.c.rollout == _ROLLOUTS, keys.c.died.is_(None), keys.c.kind == "terminal")
    .order_by(keys.c.recorded)
)
_HOMES = select(*rollouts.c["rollout", "shard", "attempt"]).where(
    rollouts.c.run == _RUN, rollouts.c.rollout == _ROLLOUTS
)
_OUTLINE = _SEALED.add_columns(keys.c.admission, case((keys.c.call == bindparam("call"), _META)).label("meta"))
_DETAILS = _SEALED.add_columns(*keys.c["key", "tokens", "digest"], _META.label("meta"))
_NAMED = _DETAILS.where(keys.c.call == any_(bindparam("calls", type_=ARRAY(Text))))


class SealedCalls:
    """Rows come in the order of their seals."""

    def __init__(self, database: Database, run: int) -> None:
        self._database, self._run = database, run

    def outline(self, names: Collection[str], with_meta: str) -> tuple[Rows, Rows]:
        """The live rollouts among these, and their calls, as of one moment. Only the call named has its `meta`."""
        parameters = {"run": self._run, "rollouts": list(names), "call": with_meta}

        def read(connection: Connection) -> tuple[Rows, Rows]:
            return connection.execute(_HOMES, parameters).all(), connection.execute(_OUTLINE, parameters).all()

        return self._database.read(read)

    def named(self, names: Collection[str], calls: Collection[str]) -> Rows:
        return self._database.rows(_NAMED, {"run": self._run, "rollouts": list(names), "calls": list(calls)})

    def starting_with(self, rollout: str, prefixes: Collection[str], meta: Mapping[str, str]) -> Rows:
        """The calls whose name has one of the prefixes, and whose `meta` has these fields."""
        query = _DETAILS.where(or_(*(keys.c.call.startswith(prefix, autoescape=True) for prefix in prefixes)))
        query = query.where(*(_META[field].as_string() == value for field, value in meta.items()))
        return self._database.rows(query, {"run": self._run, "rollouts": [rollout]})
