"""`prefix-ledger rm`: removing a finished run for good."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from prefix_ledger.cli.commands.admin.retention import Yes, confirm
from prefix_ledger.cli.options import AsJson, RunName, Url
from prefix_ledger.cli.output import note, progress, say_result, size
from prefix_ledger.core.text import counted

if TYPE_CHECKING:
    from prefix_ledger.audit.admin.remove import Removal

app = typer.Typer()


@app.command()
def rm(
    run: RunName,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Export the run's events to this file first.")
    ] = None,
    store_is_gone: Annotated[
        bool, typer.Option("--store-is-gone", help="Go on even if the run's folder cannot be found or reached.")
    ] = False,
    yes: Yes = False,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Delete a finished run for good, with its checkpoints and its folder, and free its name. Asks first.

    Only the owner of the ledger's schema may do this. If it is killed, run it again.
    """
    from prefix_ledger.audit.admin import remove
    from prefix_ledger.postgres.database import Database

    with Database(url, writes=True) as database:
        removal = remove.plan(database, run, store_is_gone=store_is_gone)
        _say_what_goes(removal)
        confirm(yes)
        with progress("Removing") as report:
            exported = remove.remove(database, removal, output, report)
    gone = {name: getattr(removal, name) for name in ("checkpoints", "folder", "files", "bytes")}
    result = {"ok": True, "run": run, **gone, "export": exported and asdict(exported)}
    kept = f" Its {counted(exported.events, 'event')} are now only in {exported.file}" if exported else ""
    say_result(as_json, result, f"Removed run {run}.{kept}")


def _say_what_goes(removal: Removal) -> None:
    pinned = f" (pinned: {', '.join(map(str, removal.pinned))})" if removal.pinned else ""
    events, checkpoints = counted(removal.run.position, "event"), counted(removal.checkpoints, "checkpoint")
    note(f"Removes run {removal.run.name} for good, with {events} and {checkpoints}{pinned}.")
    if removal.folder == "deleted":
        note(f"That deletes {removal.place}: {counted(removal.files, 'file')}, {size(removal.bytes)}.")
    elif removal.folder == "written_off":
        note(f"The run's folder is not to be found at {removal.place}. Whatever is left of it stays where it is.")
    else:
        note("No payload is deleted, since the run has no folder of its own.")
