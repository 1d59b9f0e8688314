"""Checks on everything that the ledger's promises rest on. They change nothing, and an auditor can run them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

from prefix_ledger.audit.admin.lost_history import require_whole_history
from prefix_ledger.audit.live import status
from prefix_ledger.audit.live.durability import Finding, Result, fsync, setting, standbys
from prefix_ledger.audit.live.public_views import Row, RunViews, all_runs, read_run
from prefix_ledger.core.errors import LedgerError, Unreachable
from prefix_ledger.postgres import roles, schema
from prefix_ledger.postgres.connections import Connection, connect, translated_errors
from prefix_ledger.postgres.database import Database, resolve_url
from prefix_ledger.postgres.urls import public_url
from prefix_ledger.runtime.retry import Retry
from prefix_ledger.stores.registry import located, open_folder
from prefix_ledger.stores.run_folder import MARK

_GUARDS = ["append_only", "only_archiving_deletes", "only_the_archived_run"]
_GUARDS_OFF = """
SELECT * FROM unnest('{events, flushes}'::text[]), unnest(%s::text[]) AS guard EXCEPT
SELECT relname, tgname FROM pg_trigger AS t JOIN pg_class AS c ON c.oid = t.tgrelid
WHERE c.relnamespace = 'ledger_state'::regnamespace AND t.tgenabled = 'A'
"""


@dataclass(frozen=True)
class Check:
    check: str
    result: Result
    detail: str
    run: str | None = None


def examine(url: str | None) -> Iterator[Check]:
    """Each check as it ends. Without a connection or the right schema, the rest are left out."""
    try:
        url = resolve_url(url)
        with translated_errors(url):
            connection = connect(url)
    except Unreachable as error:
        yield Check("connection", "unreachable", str(error))
        return

    def attempt(name: str, check: Callable[[], Finding], run: str | None = None) -> Check:
        try:
            with translated_errors(url):
                return Check(name, *check(), run)
        except LedgerError as error:
            return Check(name, "unreachable" if isinstance(error, Unreachable) else "fault", str(error), run)

    with connection:
        yield attempt("connection", partial(_connection, connection, url))
        yield attempt("fsync", partial(fsync, connection))
        yield attempt("standbys", partial(standbys, connection))
        yield (version := attempt("schema", partial(_schema, connection)))
        if version.result != "ok":
            return
        yield attempt("append_only", partial(_append_only, connection))
        yield attempt("grants", partial(_grants, connection))
        yield attempt("frozen_writers", partial(_frozen_writers, connection))
    with Database(url, Retry(timeout=0)) as database:
        away: dict[str, Check] = {}  # each try at a store that is away may take its whole timeout
        for run in all_runs(database):
            if run["mode"] == "removing":
                yield Check("store", "warning", "its removal has not ended: run `prefix-ledger rm` again", run["run"])
            if run["mode"] != "live" or run["store"] is None:
                continue
            if run["store"] not in away:
                yield (store := attempt("store", partial(_store, database, run), run["run"]))
                if store.result == "unreachable":
                    away[run["store"]] = store
            else:
                yield Check("store", "unreachable", f"not tried, after run {away[run['store']].run}'s", run["run"])
            yield attempt("collector", partial(read_run, database, run["run"], _collector), run["run"])


def _connection(connection: Connection, url: str) -> Finding:
    found = f"{public_url(url)}, PostgreSQL {setting(connection, 'server_version')}"
    if setting(connection, "transaction_read_only") == "on":
        return "warning", f"{found}: read-only, as a standby is, so jobs and collectors cannot use it"
    return "ok", found


def _schema(connection: Connection) -> Finding:
    schema.require_current(version := schema.read_version(connection))
    return "ok", f"version {version}"


def _append_only(connection: Connection) -> Finding:
    if off := sorted(f"{name} on ledger_state.{table}" for table, name in connection.execute(_GUARDS_OFF, [_GUARDS])):
        return "fault", f"triggers are missing or not ENABLE ALWAYS: {', '.join(off)}"
    return "ok", "triggers refuse any change to an event"


def _grants(connection: Connection) -> Finding:
    if faults := roles.grant_faults(connection):
        if len(faults) == len(roles.absent_roles(connection)):  # and so nothing else is amiss
            return "warning", f"{'; '.join(faults)}. The ledger works for its owner without them. {roles.ADVICE}"
        return "fault", f"{'; '.join(faults)}. {roles.ADVICE} Revoke by hand what a role should not have."
    return "ok", "the auditor, the writer and the collector have what they need, and cannot change an event"


def _frozen_writers(connection: Connection) -> Finding:
    if faults := roles.frozen_writer_faults(connection):
        # A managed database may never grant this, and no data is at risk without it.
        return "warning", f"{'; '.join(faults)}. That matters only if several roles write. {roles.ADVICE}"
    return "ok", "one that holds a run's lock can be ended from any role"


def _store(database: Database, run: Row) -> Finding:
    place = located(run["store"])
    with open_folder(run["store"], run["run"]) as folder:
        if not run["store_marked"] and not folder.store.sizes([MARK]):
            return "ok", f"{place} has no mark yet: no client or collector has used it"
        folder.check(str(run["uid"]))
        require_whole_history(database, run["run"], folder)
    return "ok", f"{place} can be read from here, and bears the run's mark"


def _collector(views: RunViews) -> Finding:
    passes, stored = status.collectors(views), status.storage(views)
    if concerns := status.collector_concerns(passes, stored):
        return "fault" if passes and passes[0]["error"] else "warning", "; ".join(concerns)
    last = f"last pass {passes[0]['age'] // timedelta(seconds=1):,} s ago" if passes else "no pass yet"
    return "ok", f"{last}, collectable keys: {status.backlog(stored):,}"
