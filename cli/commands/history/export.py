from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from prefix_ledger.cli.options import AsJson, Output, RunName, Url
from prefix_ledger.cli.output import progress, say_result

app = typer.Typer()


@app.command()
def export(run: RunName, output: Output, url: Url = None, as_json: AsJson = False) -> None:
    """Write a run's events as JSON Lines with a running hash.

    A name that ends in .gz, .zst, .xz or .bz2 is compressed. The file has no tokens, but has `meta` as it was given.
    """
    from prefix_ledger.audit.admin import export as audit
    from prefix_ledger.audit.history.open_source import open_history

    with progress("Exporting") as report, open_history(run, url, None, report) as history:
        exported = audit.export(history, output)
    done = f"Wrote the {exported.events:,} events of run {run} to {exported.file}"
    say_result(as_json, asdict(exported), done, f"Its hash is {exported.hash}.")


@app.command("import")
def import_(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="An export.", show_default=False)],
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Load an export into this ledger, for SQL. The run is read-only, and no collector acts on it."""
    from prefix_ledger.audit.admin.export_format import FileHistory
    from prefix_ledger.audit.admin.rebuild import import_run
    from prefix_ledger.postgres.database import Database

    with progress("Importing") as report:
        history = FileHistory(file, report)
        with Database(url) as database:
            import_run(database, history)
    imported = {"run": history.run, "events": history.last, "hash": history.hash}
    say_result(as_json, imported, f"Imported the {history.last:,} events of run {history.run}, read-only.")


@app.command()
def archive(run: RunName, output: Output, url: Url = None, as_json: AsJson = False) -> None:
    """Export a finished, fully collected run, verify the file, and then remove the run's events.

    If it is killed, run it again. The view ledger.archives keeps the record, and the name stays taken.
    """
    from prefix_ledger.audit.admin import archive as audit
    from prefix_ledger.postgres.database import Database

    with Database(url) as database, progress("Archiving") as report:
        record = audit.archive(database, run, output, report)
    done = f"The {record.events:,} events of run {run} are now only in {record.file}"
    say_result(as_json, asdict(record), done, f"Its hash is {record.hash}.")
