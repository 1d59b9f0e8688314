from __future__ import annotations

from typing import Annotated

import typer

from prefix_ledger.cli.options import AsJson, ExportFile, Output, RunOrFile, Url
from prefix_ledger.cli.output import progress, say_result, size

app = typer.Typer()


@app.command()
def report(
    output: Output,
    run: RunOrFile = None,
    rollout: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Include this rollout, and open on it. May be repeated.")
    ] = None,
    file: ExportFile = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Draw a run as one HTML page that works offline."""
    from prefix_ledger.audit.history.open_source import open_history
    from prefix_ledger.audit.report.page import write_report

    with progress("Drawing") as tell, open_history(run, url, file, tell) as history:
        written = write_report(history, output, rollout or [])
    page = {"run": history.run, "file": str(output.absolute()), "events": history.last, "bytes": written}
    say_result(as_json, page, f"Wrote the report of run {history.run} to {page['file']} ({size(written)})")
