from __future__ import annotations

from dataclasses import asdict

import typer

from prefix_ledger.cli.options import AsJson, Url
from prefix_ledger.cli.output import EXIT_FAULT, EXIT_UNREACHABLE, say_json, say_table

app = typer.Typer()


@app.command()
def doctor(url: Url = None, as_json: AsJson = False) -> None:
    """Check the connection, durability, schema, grants, stores and collectors.

    Exits with 3 if the database or a store is unreachable, else with 1 if a check found a fault. Warnings leave it 0.
    """
    from prefix_ledger.audit.live.doctor import examine

    checks = list(examine(url))
    results = {check.result for check in checks}
    code = EXIT_UNREACHABLE if "unreachable" in results else EXIT_FAULT if "fault" in results else 0
    if as_json:
        say_json({"ok": code == 0, "checks": [asdict(check) for check in checks]})
    else:
        say_table(["CHECK", "RUN", "RESULT", "DETAIL"], ([c.check, c.run, c.result, c.detail] for c in checks))
    raise typer.Exit(code)
