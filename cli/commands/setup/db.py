"""`prefix-ledger db`: the embedded server."""

from __future__ import annotations

import typer

from prefix_ledger.cli.options import AsJson
from prefix_ledger.cli.output import say_result

app = typer.Typer()
_db = typer.Typer(no_args_is_help=True, help="Manage the embedded PostgreSQL server in PREFIX_LEDGER_HOME.")
app.add_typer(_db, name="db")


@_db.command()
def start(as_json: AsJson = False) -> None:
    """Start and migrate the embedded server, if it is not running."""
    from prefix_ledger.postgres import embedded

    address, home = embedded.start(), embedded.home()
    say_result(as_json, {"url": address, "home": home}, f"The embedded server in {home} is running at {address}")


@_db.command()
def stop(as_json: AsJson = False) -> None:
    """Stop the embedded server. Its data stays."""
    from prefix_ledger.postgres import embedded

    stopped, home = embedded.stop(), embedded.home()
    state = "has stopped" if stopped else "was not running"
    say_result(as_json, {"stopped": stopped, "home": home}, f"The embedded server in {home} {state}")


@_db.command()
def url(as_json: AsJson = False) -> None:
    """Print the embedded server's URL, starting it if need be: psql "$(prefix-ledger db url)"."""
    from prefix_ledger.postgres import embedded

    address = embedded.start()
    say_result(as_json, {"url": address}, address)
