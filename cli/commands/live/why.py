from __future__ import annotations

from typing import Annotated

import typer

from prefix_ledger.cli.options import AsJson, RunName, Url
from prefix_ledger.cli.output import say, say_json, say_table, size

app = typer.Typer()

_KEYS_SHOWN = 50


@app.command()
def why(
    run: RunName,
    name: Annotated[
        str, typer.Argument(metavar="KEY", help="A key, a pack's file name or a rollout.", show_default=False)
    ],
    rollout: Annotated[bool, typer.Option("--rollout", help="Take it for a rollout, even if it is a key too.")] = False,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Say why a key, a pack or a rollout is still here. For a deleted key, say who deleted it and why."""
    from prefix_ledger.audit.live import why as audit
    from prefix_ledger.audit.live.public_views import read_run
    from prefix_ledger.postgres.database import Database

    with Database(url) as database:
        found = read_run(database, run, lambda views: audit.why(views, name, rollout=rollout))
    if as_json:
        say_json(found)
        return
    say(found["explanation"])
    if calls := found.get("calls"):
        say()
        say_table(["CALL", "STATE", "TOKENS"], ([c["call"], c["state"], f"{c['tokens']:,}"] for c in calls))
    if results := found.get("results"):
        say("", f"Stored results: {', '.join(map(repr, results))}")
    if keys := found.get("keys"):
        say()
        rows = ([f"{k['keys']:,}", k["state"], k["reason"], size(k["bytes"])] for k in keys)
        say_table(["KEYS", "STATE", "REASON", "BYTES"], rows)
    if listed := found.get("key_list"):
        say()
        columns = [name for name in listed[0] if name != "bytes"]
        shown = sorted(listed, key=lambda key: key["state"] != "protected")[:_KEYS_SHOWN]
        say_table([*map(str.upper, columns), "BYTES"], ([*map(key.get, columns), key["bytes"]] for key in shown))
        if len(listed) > len(shown):
            say(f"and {len(listed) - len(shown):,} more; --json has them all")
