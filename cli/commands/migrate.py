from __future__ import annotations

import typer

from prefix_ledger.cli.options import AsJson, Url
from prefix_ledger.cli.output import say, say_json

app = typer.Typer()


@app.command()
def migrate(url: Url = None, as_json: AsJson = False) -> None:
    """Create the ledger's schema in a database, or bring it up to date."""
    from prefix_ledger.postgres import schema
    from prefix_ledger.postgres.urls import resolve_url

    before, after = schema.migrate(resolve_url(url))
    if as_json:
        say_json({"before": before, "after": after})
    elif before == after:
        say(f"The schema is already at version {after}.")
    else:
        say(f"Created the schema at version {after}." if before is None else f"Migrated from {before} to {after}.")
