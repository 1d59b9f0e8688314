"""`prefix-ledger migrate` and `roles`."""

from __future__ import annotations

import typer

from prefix_ledger.cli.options import AsJson, Url
from prefix_ledger.cli.output import note, say, say_json

app = typer.Typer()


@app.command()
def migrate(url: Url = None, as_json: AsJson = False) -> None:
    """Create the ledger's schema in a database, or bring it up to date."""
    from prefix_ledger.postgres import roles, schema
    from prefix_ledger.postgres.connections import connect, translated_errors
    from prefix_ledger.postgres.database import resolve_url

    url = resolve_url(url)
    before, after = schema.migrate(url)
    with translated_errors(url), connect(url) as connection:
        faults = roles.grant_faults(connection) + roles.frozen_writer_faults(connection)
    if as_json:
        say_json({"before": before, "after": after})
    elif before == after:
        say(f"The schema is already at version {after}.")
    else:
        say(f"Created the schema at version {after}." if before is None else f"Migrated from {before} to {after}.")
    if faults:
        note(f"The ledger works for its owner, but its roles are not set up: {'; '.join(faults)}. {roles.ADVICE}")


@app.command()
def roles() -> None:
    """Print the SQL that sets up the auditor's, writer's and collector's roles, where `migrate` could not."""
    from prefix_ledger.postgres.roles import setup_script

    say(*setup_script().splitlines())
