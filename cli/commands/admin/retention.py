"""The commands that keep or free a run's data: pin, unpin, release, abort, finish, hold, unhold and accept-loss."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from prefix_ledger.cli.options import AsJson, RunName, Url
from prefix_ledger.cli.output import EXIT_FAULT, note, say, say_json, say_result, size
from prefix_ledger.core.errors import UsageError
from prefix_ledger.core.text import counted

if TYPE_CHECKING:
    from prefix_ledger.audit.admin.retention import Preview
    from prefix_ledger.audit.live.public_views import RunViews

app = typer.Typer()

Number = Annotated[int, typer.Argument(metavar="CHECKPOINT", help="The checkpoint's number.", show_default=False)]
HoldName = Annotated[str, typer.Argument(metavar="NAME", help="The hold's name.", show_default=False)]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask.")]


@app.command()
def pin(run: RunName, checkpoint: Number, url: Url = None, as_json: AsJson = False) -> None:
    """Keep a committed checkpoint, however many come after it."""
    command = {"op": "pin", "run": run, "checkpoint": checkpoint, "pinned": True}
    _keep(url, command, f"Pinned checkpoint {checkpoint}.", as_json)


@app.command()
def hold(
    run: RunName,
    name: HoldName,
    reason: Annotated[str | None, typer.Option(help="Why, for whoever finds the hold.")] = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Stop a run's collection, so that the evidence stays for a post-mortem."""
    command = {"op": "hold", "run": run, "name": name, "held": True, "reason": reason}
    _keep(url, command, f"Set the hold {name!r}. Nothing more of {run} is condemned until it is lifted.", as_json)


@app.command()
def unpin(run: RunName, checkpoint: Number, yes: Yes = False, url: Url = None, as_json: AsJson = False) -> None:
    """Let a pinned checkpoint be released again. Asks first."""
    from prefix_ledger.audit.admin import retention

    _free(url, run, lambda views: retention.unpin(views, checkpoint), yes, as_json)


@app.command()
def release(run: RunName, checkpoint: Number, yes: Yes = False, url: Url = None, as_json: AsJson = False) -> None:
    """Give a committed checkpoint up for good. Asks first."""
    from prefix_ledger.audit.admin import retention

    _free(url, run, lambda views: retention.release(views, checkpoint), yes, as_json)


@app.command()
def abort(
    run: RunName,
    checkpoint: Annotated[int | None, typer.Argument(metavar="[CHECKPOINT]", help="Default: the open one.")] = None,
    yes: Yes = False,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Give an open checkpoint up. Asks first."""
    from prefix_ledger.audit.admin import retention

    _free(url, run, lambda views: retention.abort(views, checkpoint), yes, as_json)


@app.command()
def finish(run: RunName, yes: Yes = False, url: Url = None, as_json: AsJson = False) -> None:
    """End a run and its live rollouts. Committed checkpoints stay. Asks first."""
    from prefix_ledger.audit.admin import retention

    _free(url, run, retention.finish, yes, as_json)


@app.command()
def unhold(run: RunName, name: HoldName, yes: Yes = False, url: Url = None, as_json: AsJson = False) -> None:
    """Lift a hold. Asks first."""
    from prefix_ledger.audit.admin import retention

    _free(url, run, lambda views: retention.unhold(views, name), yes, as_json)


@app.command("accept-loss")
def accept_loss(run: RunName, yes: Yes = False, url: Url = None, as_json: AsJson = False) -> None:
    """Let a run go on although its database has lost events, as after a restore from a backup. Asks first.

    Stop every job and collector before this, and make sure that no newer copy of the database is left.
    It sets a hold and deletes no payload. Then `verify --store` says which checkpoints can still be restored.
    """
    from prefix_ledger.audit.admin import lost_history
    from prefix_ledger.postgres.database import Database
    from prefix_ledger.postgres.queries.runs import get_run

    with Database(url) as database:
        record = get_run(database, run)
        if loss := lost_history.find_loss(database, record):
            note(f"The log of {run} has lost events, and ends at position {loss.position}.")
            if loss.reached:
                note(f"The store saw it reach position {loss.reached}.")
            if loss.snapshots:
                note(f"The snapshots of these checkpoints will be deleted: {', '.join(map(str, loss.snapshots))}.")
            confirm(yes)
            lost_history.accept_loss(database, record, loss)
    if as_json:
        say_json({"ok": True, "loss": loss and asdict(loss), "hold": loss and lost_history.HOLD})
    elif loss:
        say(f"Done. The hold {lost_history.HOLD!r} keeps every payload until you lift it.")
    else:
        say(f"The store shows no lost events for {run}. Nothing was changed.")


def _keep(url: str | None, command: dict[str, Any], done: str, as_json: bool) -> None:
    from prefix_ledger.audit.admin.retention import send
    from prefix_ledger.audit.live.public_views import read_run
    from prefix_ledger.postgres.database import Database

    with Database(url) as database:
        read_run(database, command["run"], lambda _: None)  # for the near names
        send(database, command)
    say_result(as_json, {"ok": True, "command": command}, done)


def _free(url: str | None, run: str, planner: Callable[[RunViews], Preview], yes: bool, as_json: bool) -> None:
    from prefix_ledger.audit.admin.retention import send
    from prefix_ledger.audit.live.public_views import read_run
    from prefix_ledger.postgres.database import Database

    with Database(url) as database:
        plan = read_run(database, run, planner)
        note(f"{plan.summary}. That frees {counted(plan.keys, 'key')}, {size(plan.bytes)}.")
        confirm(yes)
        send(database, plan.command)
    frees = {"keys": plan.keys, "bytes": plan.bytes}
    say_result(as_json, {"ok": True, "command": plan.command, "frees": frees}, "Done.")


def confirm(yes: bool) -> None:
    """Ends the command unless `--yes` was given, or the user agrees now."""
    if yes:
        return
    if not (sys.stdin and sys.stdin.isatty()):
        raise UsageError("nothing was changed: there is no terminal to ask on. Pass --yes to go ahead")
    print("Go ahead? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.buffer.readline().strip().lower() not in (b"y", b"yes"):
        note("Nothing was changed.")
        raise typer.Exit(EXIT_FAULT)
