"""What the drill sees of a run: the public views, and the store's own listing."""

from __future__ import annotations

from typing import Any, NamedTuple

from prefix_ledger.postgres.database import Database
from prefix_ledger.runtime.retry import Retry, retrying
from prefix_ledger.stores.registry import open_folder

_PROGRESS = """
SELECT r.launch,
    (SELECT coalesce(sum(incarnation), 0) FROM ledger.shards WHERE run = :run),
    EXISTS (SELECT FROM ledger.calls WHERE run = :run AND state = 'offered')
FROM ledger.runs AS r WHERE r.run = :run
"""
_RUNNING = """
SELECT s.shard, s.pid, c.rollout, c.tokens
FROM ledger.calls AS c JOIN ledger.rollouts USING (run, rollout) JOIN ledger.shards AS s USING (run, shard)
WHERE run = :run AND c.state = 'running'
"""
_RECOVERIES = "SELECT position, tokens_recovered, calls_restarted FROM ledger.recoveries WHERE run = :run"


class RunProgress(NamedTuple):
    launch: int = 0
    joins: int = 0
    has_offered_calls: bool = False


class DrillViews:
    def __init__(self, database: Database, run: str) -> None:
        self._database, self.run = database, run

    def _rows(self, query: str) -> list[Any]:
        return list(self._database.rows(query, {"run": self.run}))

    def _value(self, query: str) -> Any:
        return next((row[0] for row in self._rows(query)), None)

    def progress(self) -> RunProgress:
        return next((RunProgress(*row) for row in self._rows(_PROGRESS)), RunProgress())

    def position(self) -> int:
        return int(self._value("SELECT position FROM ledger.runs WHERE run = :run") or 0)

    def store(self) -> str | None:
        store: str | None = self._value("SELECT store FROM ledger.runs WHERE run = :run")
        return store

    def running(self) -> dict[tuple[str, int], dict[str, int]]:
        """By shard and its process id, the durable tokens of each rollout whose call is running."""
        shards: dict[tuple[str, int], dict[str, int]] = {}
        for shard, pid, rollout, tokens in self._rows(_RUNNING):
            shards.setdefault((shard, pid), {})[rollout] = tokens
        return shards

    def recoveries(self) -> list[Any]:
        return self._rows(_RECOVERIES)

    def last_collection(self) -> Any:
        return self._value("SELECT max(last_pass) FROM ledger.collectors WHERE run = :run")

    def keys(self) -> tuple[int, int]:
        """How many are deleted, and how many are not."""
        counts = dict(
            self._rows("SELECT state = 'deleted', count(*) FROM ledger.protection WHERE run = :run GROUP BY 1")
        )
        return counts.get(True, 0), counts.get(False, 0)

    def stored_objects(self) -> int:
        if (store := self.store()) is None:
            return 0
        with open_folder(store, self.run) as folder:
            return retrying(Retry(), lambda: sum(1 for _ in folder.objects()))
