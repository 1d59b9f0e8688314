"""Going through a run's stored rollouts a page at a time, beside its job and its collector."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from numbers import Integral

from prefix_ledger.audit.live.public_views import require_storable
from prefix_ledger.audit.rollouts.contents import Contents, OnDamage, Row
from prefix_ledger.audit.rollouts.versions import OUTCOMES, Version, versions_of
from prefix_ledger.core.errors import PayloadError, PayloadMissing, UsageError
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.queries import stored_rollouts
from prefix_ledger.postgres.queries.archives import require_not_archived
from prefix_ledger.postgres.queries.runs import get_run
from prefix_ledger.postgres.queries.stored_rollouts import StoredRollout
from prefix_ledger.runtime.extras import require
from prefix_ledger.runtime.groups import in_groups
from prefix_ledger.stores import chains
from prefix_ledger.stores.registry import open_folder
from prefix_ledger.stores.run_folder import RunFolder

_BYTES_AT_ONCE = 16 * 2**20
_ASSUMED_BYTES = 2**18  # of a key whose size the ledger was not told

_IS_SERVED = "SELECT FROM ledger.runs WHERE run = :run AND meta -> 'serve' ->> 'salt' IS NOT NULL"

_Chosen = tuple[StoredRollout, list[Version]]


@dataclass(frozen=True)
class _Filter:
    names: list[str] | None
    batch: int | None
    weight_version: int | None
    outcome: str | None

    def __post_init__(self) -> None:
        for name in self.names or ():
            if not isinstance(name, str):
                raise UsageError("rollouts must be a name or a list of names")
            require_storable("a rollout's name", name)
        for what, value in (("batch", self.batch), ("weight version", self.weight_version)):
            if value is not None and (isinstance(value, bool) or not isinstance(value, Integral) or value < 0):
                raise UsageError(f"the {what} must be a whole number, 0 or more")
        if self.outcome not in (None, *OUTCOMES):
            raise UsageError(f"the outcome must be one of {', '.join(OUTCOMES)}")

    def versions(self, rollout: StoredRollout) -> list[Version]:
        return [
            each
            for each in versions_of(rollout)
            if self.batch in (None, each.columns["batch"]) and self.outcome in (None, each.columns["outcome"])
        ]


def read_rollouts(
    run: str,
    *,
    url: str | None = None,
    rollouts: str | Iterable[str] | None = None,
    batch: int | None = None,
    weight_version: int | None = None,
    outcome: str | None = None,
    on_damage: OnDamage | None = None,
) -> Iterator[Row]:
    """A dict for each call that the run still has in its store, in order of rollout. It disturbs no job.

    In `rollouts`, a `*` stands for any text. `weight_version` takes the calls that have a token from those weights.
    A missing or damaged payload raises a `PayloadError`. With `on_damage`, that is given the error instead, and the
    call is left out.
    """
    if not isinstance(run, str):
        raise UsageError("run must be the run's name")
    if rollouts is not None and (isinstance(rollouts, str) or not isinstance(rollouts, Iterable)):
        rollouts = [rollouts]
    wanted = _Filter(None if rollouts is None else list(rollouts), batch, weight_version, outcome)
    return _rows(run, url, wanted, on_damage or _raise)


def _raise(error: PayloadError) -> None:
    raise error from None


def _rows(run: str, url: str | None, wanted: _Filter, on_damage: OnDamage) -> Iterator[Row]:
    with Database(url) as database:
        record = get_run(database, run)
        require_not_archived(database, run)
        if record.store is None:
            raise UsageError(f"run {run!r} was started without a store")
        if not record.has_keys:
            return
        as_given = _of_a_gateway() if database.rows(_IS_SERVED, {"run": run}) else lambda row: [row]
        with open_folder(record.store, run) as folder:
            if record.store_marked:  # or a store that is not mounted would look like a loss of everything
                folder.check(record.uid)
            reader = _Reader(database, record.id, folder, wanted)
            for rollout, versions, stored in reader.rollouts():
                contents = Contents(rollout, stored, on_damage)
                for version in versions:
                    for row in contents.rows(version):
                        if wanted.weight_version is None or wanted.weight_version in row["weight_versions"]:
                            yield from as_given(row)


def _of_a_gateway() -> Callable[[Row], list[Row]]:
    require("serve", "orjson", by="Reading a gateway's run")
    from prefix_ledger.gateway.exchange import with_exchange
    from prefix_ledger.gateway.shelf import is_sample

    return lambda row: [with_exchange(row)] if is_sample(row["rollout"]) else []


class _Reader:
    def __init__(self, database: Database, run: int, folder: RunFolder, wanted: _Filter) -> None:
        self._database, self._run, self._folder, self._wanted = database, run, folder, wanted

    def rollouts(self) -> Iterator[tuple[StoredRollout, list[Version], chains.Stored]]:
        for names in self._pages():
            for group in in_groups(self._load(names), _BYTES_AT_ONCE, lambda each: sum(_keys_to_read(each).values())):
                stored = self._folder.read(key for each in group for key in _keys_to_read(each))
                for each in group:
                    yield from self._settled(each, stored)

    def _pages(self) -> Iterator[list[str]]:
        given = self._wanted.names
        if given is not None and not any("*" in name for name in given):
            yield from in_groups(sorted(set(given)), stored_rollouts.PAGE_KEYS // 8)
            return
        pattern = re.compile("|".join(re.escape(name).replace(r"\*", ".*") for name in given or ["*"]), re.DOTALL)
        after = ""
        while names := stored_rollouts.next_names(self._database, self._run, after):
            yield list(filter(pattern.fullmatch, names))
            after = names[-1]

    def _load(self, names: list[str]) -> list[_Chosen]:
        loaded = stored_rollouts.load(self._database, self._run, names)
        return [(rollout, versions) for rollout in loaded if (versions := self._wanted.versions(rollout))]

    def _settled(
        self, chosen: _Chosen, stored: chains.Stored
    ) -> Iterator[tuple[StoredRollout, list[Version], chains.Stored]]:
        """The collector may have deleted a payload since the ledger was asked, so the ledger is asked again.

        A running call may have been sealed meanwhile, and then its tokens are under another key. The collector
        condemns before it deletes, so a missing key that the ledger still lists is a real loss.
        """
        while missing := {key for key in _keys_to_read(chosen) if isinstance(stored[key], PayloadMissing)}:
            again = self._load([chosen[0].name])
            if not again:
                return
            if missing <= {key.key for key in again[0][0].keys}:
                break
            chosen = again[0]
            stored = self._folder.read(_keys_to_read(chosen))
        yield *chosen, stored


def _keys_to_read(chosen: _Chosen) -> dict[str, int]:
    """Gives the keys with their sizes. All terminal rows are read, since any may hold part of another's prompt."""
    rollout, versions = chosen
    terminals = (key for key in rollout.keys if key.kind == "terminal")
    shown = (key for version in versions for keys in version.calls.values() for key in keys)
    return {key.key: key.bytes or _ASSUMED_BYTES for key in (*terminals, *shown)}
