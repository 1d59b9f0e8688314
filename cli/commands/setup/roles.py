from __future__ import annotations

import typer

from prefix_ledger.cli.output import say

app = typer.Typer()


@app.command()
def roles() -> None:
    """Print the SQL that sets up the auditor's, writer's and collector's roles, where `migrate` could not."""
    from prefix_ledger.postgres.roles import setup_script

    say(*setup_script().splitlines())
