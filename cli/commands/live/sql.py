from __future__ import annotations

import json
import os
from typing import Annotated

import typer

from prefix_ledger.cli.options import AsJson, Url
from prefix_ledger.cli.output import say_json, say_table
from prefix_ledger.core.errors import UsageError

app = typer.Typer()


@app.command()
def sql(
    query: Annotated[str | None, typer.Argument(metavar="[QUERY]", help="Default: open psql.")] = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Run one read-only query on the ledger, or open psql on it."""
    from prefix_ledger.audit.live.public_views import plain, require_storable
    from prefix_ledger.postgres.console import psql_command, run_query
    from prefix_ledger.postgres.database import resolve_url

    if query is None:
        if as_json:
            raise UsageError("--json needs a query")
        arguments, environment = psql_command(resolve_url(url))
        os.execve(arguments[0], arguments, environment)
    require_storable("the query", query)
    columns, rows = run_query(resolve_url(url), query)
    if not as_json:
        say_table(columns, ([_cell(value) for value in row] for row in rows))
    elif len(set(columns)) < len(columns):
        raise UsageError("--json needs a name of its own for each column: use AS")
    else:
        say_json([dict(zip(columns, map(plain, row), strict=True)) for row in rows])


def _cell(value: object) -> object:
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict | list | bool) else value
