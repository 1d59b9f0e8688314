"""`prefix-ledger runs`, `status` and `checkpoints`."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Annotated, Any

import typer

from prefix_ledger.cli.options import AsJson, RunName, Url
from prefix_ledger.cli.output import ago, duration, moment, say, say_json, say_table, size, write
from prefix_ledger.core.text import counted

app = typer.Typer()

Row = dict[str, Any]

_WATCH_SECONDS = 2.0
_WAIT_PER_SECOND_QUERIED = 4
_MOST_SHARDS = 20
_HOLDERS = {"call": "live calls", "redo_log": "the redo log", "keep_for": "keep_for", "hold": "a hold"}


@app.command()
def runs(url: Url = None, as_json: AsJson = False) -> None:
    """List the ledger's runs."""
    from prefix_ledger.audit.live.public_views import all_runs
    from prefix_ledger.postgres.database import Database

    with Database(url) as database:
        found = all_runs(database)
    if as_json:
        say_json(found)
    elif not found:
        say("The ledger has no runs.")
    else:
        counts = ("launch", "shards", "rollouts", "head", "position")
        say_table(
            ["RUN", "STATE", "LAUNCH", "SHARDS", "ROLLOUTS", "HEAD", "EVENTS", "LAST EVENT", "STORE"],
            ([r["run"], _state(r), *map(r.get, counts), moment(r["last_event_at"]), r["store"]] for r in found),
        )


@app.command()
def checkpoints(
    run: RunName,
    retained: Annotated[bool, typer.Option("--retained", help="Only those that are open or committed.")] = False,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """List a run's checkpoints."""
    from prefix_ledger.audit.live.public_views import read_run
    from prefix_ledger.postgres.database import Database
    from prefix_ledger.postgres.queries.archives import require_not_archived

    with Database(url) as database:
        found = read_run(database, run, lambda views: views.checkpoints(retained_only=retained))
        require_not_archived(database, run)
    if as_json:
        say_json(found)
    elif found:
        _say_checkpoints(found)
    else:
        say(f"{run} has no {'retained ' if retained else ''}checkpoints.")


@app.command()
def status(
    run: RunName,
    watch: Annotated[bool, typer.Option("--watch", help="Show it again every few seconds, until Ctrl-C.")] = False,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Show where a run stands: shards, calls, checkpoints, storage and the collector."""
    from prefix_ledger.audit.live import status as audit
    from prefix_ledger.audit.live.public_views import read_run
    from prefix_ledger.postgres.database import Database

    with Database(url) as database, suppress(*([KeyboardInterrupt] if watch else [])):
        while True:
            started = time.monotonic()
            found = read_run(database, run, audit.status)
            if watch and not as_json:
                write(["\x1b[H\x1b[J" if os.isatty(1) else "\n"])
            (say_json if as_json else _say_status)(found)
            if not watch:
                return
            time.sleep(max(_WATCH_SECONDS, (time.monotonic() - started) * _WAIT_PER_SECOND_QUERIED))


def _state(run: Row) -> str:
    return str(run["mode"] if run["mode"] != "live" else "finished" if run["finished"] else "live")


def _say_status(found: Row) -> None:
    now, rollouts, drift = found["now"], found["rollouts"], found["drift"]
    if found["mode"] == "archived":
        say(f"{found['run']}: archived. The view ledger.archives names the file that has its events.")
        return
    say(f"{found['run']}: {_state(found)}, launch {found['launch']} (opened {ago(found['launched_at'], now)})")
    for concern in found["attention"]:
        say(f"! {concern}")
    passes = (f"{each['host']} passed {ago(each['last_pass'], now)}" for each in found["collectors"][:3])
    refusals = (f"{each['count']:,} {each['code']}" for each in found["recent_refusals"])
    facts = [
        ["Events", f"{found['position']:,}, the last {ago(found['last_event_at'], now)}"],
        ["Recent refusals", ", ".join(refusals) or "none"],
        ["Rollouts", f"{rollouts['live']:,} live, {rollouts['complete']:,} of them complete"],
        ["Calls", _calls(found)],
        *([["Stored results", f"{found['results']:,}"]] if found["results"] else []),
        *([["Restart", _saving(found["last_restore"])]] if found["last_restore"] else []),
        *([["Redo log", _redo_log(found["redo_log"])]] if found["redo_log"] else []),
        *([["Drift", f"{drift['latest']:.3g} at the last step, {drift['highest']:.3g} at most"]] if drift else []),
        *([["Redo ended", _redo_end(found["redo_end"], now)]] if found["redo_end"] else []),
        ["Store", found["store"]],
        ["Collector", ", ".join(passes) or "has never passed"],
    ]
    say()
    say_table([], facts)
    for section, show in (("shards", _say_shards), ("checkpoints", _say_checkpoints), ("storage", _say_storage)):
        if found[section]:
            say()
            show([{**row, "now": now} for row in found[section]])


def _calls(found: Row) -> str:
    """A gateway retires each answer as it delivers it, so its saved answers are in the redo log, and are not live."""

    def tally(state: str, each: Row) -> str:
        return f"{each['calls']:,} {state}" + ("" if each["tokens"] is None else f" ({each['tokens']:,} tokens)")

    live = ", ".join(tally(state, each) for state, each in found["calls"].items())
    if not found["redo_log"] or not (retired := found["redo_log"]["sealed"])["calls"]:
        return live
    is_any_live = any(each["calls"] for each in found["calls"].values())
    return f"{tally('sealed', retired)} saved in the redo log; {f'live: {live}' if is_any_live else 'none live'}"


def _saving(restore: Row) -> str:
    checkpoint = restore["checkpoint"] and f"checkpoint {restore['checkpoint']}"
    if restore["forward"]:
        how = f"went forward from {checkpoint or 'the start'}"
    else:
        how = f"rolled back to {checkpoint or 'the start'}"
        how += f", because {restore['rollback_reason']}" if restore["rollback_reason"] else ""
    if not restore["tokens_reused"]:
        return f"{how}; nothing reused{' at first' if restore['partial'] else ' so far'}"
    tokens, rollouts = counted(restore["tokens_reused"], "token"), counted(restore["rollouts_reused"], "rollout")
    facts = [f"{how}; reused {'at least ' * restore['partial']}{tokens} of {rollouts}"]
    if restore["share_reused"] is not None:
        facts.append(f"{int(100 * restore['share_reused'])}% of the work since the save")
    return ", ".join([*facts, f"about {duration(max(restore['time_saved'], timedelta(seconds=1)))} of generation"])


def _redo_log(redo: Row) -> str:
    held = f"{counted(redo['rollouts'], 'retired rollout')}, {size(redo['bytes'])}"
    return f"{held}; {redo['to_learn_again']:,} more to learn from again" if redo["to_learn_again"] else held


def _redo_end(end: Row, now: datetime) -> str:
    forgotten = counted(end["tokens_forgotten"], "later token")
    what = f"{ago(end['at'], now)}, at weight version {end['weight_version']}, giving up {forgotten}"
    return f"{what}: {end['reason']}" if end["reason"] else what


def _say_shards(shards: Sequence[Row]) -> None:
    shown = shards
    if len(shards) > _MOST_SHARDS:
        shown = sorted(shards, key=lambda s: (s["last_heard"] is not None, s["last_heard"]))[:_MOST_SHARDS]
    say_table(
        ["SHARD", "INCARNATION", "ROLLOUTS", "LAST HEARD", "HOST", "PID"],
        (
            [s["shard"], s["incarnation"], s["rollouts"], ago(s["last_heard"], s["now"]), s["host"], s["pid"]]
            for s in shown
        ),
    )
    if len(shown) < len(shards):
        say(f"and {len(shards) - len(shown):,} more, heard from no earlier; --json has them all")


def _say_checkpoints(found: Sequence[Row]) -> None:
    def row(c: Row) -> list[object]:
        state = ", ".join([c["state"], *(flag for flag in ("head", "pinned") if c[flag])])
        fragments = f"{c['shards'] - c['missing_fragments']}/{c['shards']}"
        facts = map(c.get, ("label", "weight_version", "launch", "parent"))
        return [c["checkpoint"], state, *facts, fragments, moment(c["prepared_at"])]

    say_table(["CHECKPOINT", "STATE", "LABEL", "WEIGHTS", "LAUNCH", "PARENT", "FRAGMENTS", "PREPARED"], map(row, found))


def _say_storage(stored: Sequence[Row]) -> None:
    def row(s: Row) -> list[object]:
        holder = f"checkpoint {s['checkpoint']}" if s["holder"] == "checkpoint" else _HOLDERS.get(s["holder"])
        return [s["state"], holder, f"{s['keys']:,}", size(s["bytes"])]

    say_table(["STORAGE", "HELD BY", "KEYS", "BYTES"], map(row, stored))
