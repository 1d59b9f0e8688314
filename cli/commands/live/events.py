from __future__ import annotations

import json
from contextlib import suppress
from typing import Annotated, Any

import typer

from prefix_ledger.cli.options import RunName, Url
from prefix_ledger.cli.output import moment, say, say_json
from prefix_ledger.core.text import counted

app = typer.Typer()

_LINE = "{:>9}  {:20}  {:>6}  {:9}  {}"  # fixed widths, because the rows are not all known at the start
_LEFT_OUT = {"op", "code", "launch", "rollout", "call", "digest", "prefix_digest", "admission", "ok", "details"}
_MOST_ITEMS = 3
_LARGEST = 2**53


@app.command()
def events(
    run: RunName,
    follow: Annotated[bool, typer.Option("--follow", help="Keep showing new events, until Ctrl-C.")] = False,
    types: Annotated[list[str] | None, typer.Option("--type", help="An op, or refused. May be repeated.")] = None,
    launch: Annotated[int | None, typer.Option(min=0, max=_LARGEST, help="Only this launch's.")] = None,
    rollout: Annotated[str | None, typer.Option(help="Only this rollout's.")] = None,
    call: Annotated[str | None, typer.Option(help="Only those of calls with this name.")] = None,
    code: Annotated[str | None, typer.Option(help="Only refusals with this code.")] = None,
    after: Annotated[int, typer.Option(min=0, max=_LARGEST, help="Only past this position.")] = 0,
    last: Annotated[int | None, typer.Option(min=0, help="Start with only the last so many that match.")] = None,
    url: Url = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print each event whole, as a line of JSON.")] = False,
) -> None:
    """Show a run's events in order."""
    from prefix_ledger.audit.live.tail import EventFilter, read_events
    from prefix_ledger.postgres.database import Database

    wanted = EventFilter(types or (), launch, rollout, call, code)
    with Database(url) as database, suppress(*([KeyboardInterrupt] if follow else [])):
        for number, page in enumerate(read_events(database, run, wanted, after=after, last=last, follow=follow)):
            if as_json:
                for event in page:
                    say_json(event)
                continue
            if number == 0:
                say(_LINE.format("POSITION", "AT", "LAUNCH", "TYPE", "DETAILS"))
            say(*map(_line, page))


def _line(event: dict[str, Any]) -> str:
    fields = {"rollout": event["rollout"], "call": event["call"]}
    if event["code"]:
        fields = {"op": event["op"], "code": event["code"], **fields, "message": event["answer"]["message"]}
    else:
        # Of the evidence, only the drift means anything to a reader. The rest is digests, and kilobytes of base64.
        drift = event["data"].get("evidence", {}).get("drift")
        both = {**event["answer"], **event["data"], "evidence": None, "drift": drift}
        fields.update((name, value) for name, value in both.items() if name not in _LEFT_OUT)
    details = " ".join(f"{name}={_brief(value)}" for name, value in fields.items() if value is not None)
    return _LINE.format(event["position"], moment(event["at"]), event["launch"], event["type"], details)


def _brief(value: object) -> str:
    if isinstance(value, str) and value and " " not in value:
        return value
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    if isinstance(value, list | dict) and (len(value) > _MOST_ITEMS or len(text) > 120):
        return f"({counted(len(value), 'item')})"
    return text
