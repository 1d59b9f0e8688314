from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from itertools import islice
from operator import itemgetter
from typing import TYPE_CHECKING, Annotated, Any

import typer

from prefix_ledger.cli.options import AsJson, ExportFile, RunOrFile, Url
from prefix_ledger.cli.output import progress, say, say_table, size, write

if TYPE_CHECKING:
    from prefix_ledger.audit.history.moments import Inquiry
    from prefix_ledger.audit.history.story import Phase, Story

app = typer.Typer()

_ROWS_SHOWN = 20
_COLUMNS = {
    "checkpoints": ("checkpoint", "label", "weight_version", "parent", "pinned", "head", "state", "missing_fragments"),
    "rollouts": ("rollout", "shard", "attempt", "complete"),
    "calls": ("rollout", "call", "state", "tokens"),
    "redo": ("rollout", "position", "outcome", "batch"),
    "protection": ("key", "kind", "state", "reason"),
}


@app.command()
def replay(
    run: RunOrFile = None,
    until: Annotated[int | None, typer.Option(metavar="POSITION", help="Stop after this event.")] = None,
    at: Annotated[str | None, typer.Option(metavar="TIME", help="Stop at this ISO 8601 time; UTC by default.")] = None,
    checkpoint: Annotated[int | None, typer.Option(metavar="N", help="Stop at its commit, or its abort.")] = None,
    since: Annotated[int | None, typer.Option(metavar="POSITION", help="Show what changed after this event.")] = None,
    rollout: Annotated[str | None, typer.Option(metavar="NAME", help="Follow this rollout alone.")] = None,
    file: ExportFile = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Show a run as it stood at any moment. Nothing is written or deleted."""
    from prefix_ledger.audit.history.moments import Inquiry
    from prefix_ledger.audit.history.open_source import open_history
    from prefix_ledger.audit.history.replay import Moment

    moment = Moment.of(until, at, checkpoint)
    with progress("Replaying") as report, open_history(run, url, file, report) as history:
        inquiry = Inquiry(history, moment, since, rollout)
    if as_json:
        write(_json_pieces(_as_json(inquiry)))
        say()
        return
    _say_heading(inquiry, history.last)
    if inquiry.story is not None:
        _say_story(inquiry.story, since or 0)
    if since is not None:
        _say_changes(inquiry)
    elif inquiry.story is None:
        _say_state(inquiry)


def _as_json(inquiry: Inquiry) -> dict[str, Any]:
    state = inquiry.state
    result: dict[str, Any] = {"run": state.run, "position": state.position, "at": inquiry.event.at}
    result |= {"launch": state.launch, "finished": state.finished, "head": state.head, "holds": state.holds}
    result |= {view: inquiry.rows(view) for view in _COLUMNS}
    if inquiry.since is not None:
        result["since"] = inquiry.since
        result["changes"] = {
            view: ({"before": before, "after": after} for before, after in inquiry.changes(view)) for view in _COLUMNS
        }
    if inquiry.story is not None:
        result["history"] = (asdict(step) for step in inquiry.story.steps if step.position > (inquiry.since or 0))
        result["keys"] = map(asdict, inquiry.story.lives.values())
    return result


_encode = json.JSONEncoder(default=lambda at: at.astimezone(UTC).isoformat()).encode


def _json_pieces(value: object) -> Iterator[str]:
    """Writes iterators as lists without holding them, since a run's deleted keys may not fit in memory."""
    if isinstance(value, dict):
        for number, (name, item) in enumerate(value.items()):
            yield f"{', ' if number else '{'}{_encode(name)}: "
            yield from _json_pieces(item)
        yield "}"
    elif isinstance(value, Iterator):
        yield "["
        yield from (f"{', ' if number else ''}{_encode(row)}" for number, row in enumerate(value))
        yield "]"
    else:
        yield _encode(value)


def _time(at: datetime) -> str:
    return at.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _say_heading(inquiry: Inquiry, last: int) -> None:
    state, event = inquiry.state, inquiry.event
    say(f"Run {state.run} at position {state.position} of {last} ({event.type}, {_time(event.at)})")
    head = "no head" if state.head is None else f"head: checkpoint {state.head}"
    holds = f"; on hold: {', '.join(state.holds)}" if state.holds else ""
    say(f"Launch {state.launch}{', finished' if state.finished else ''}; {head}{holds}")


def _say_some(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    remaining = iter(rows)
    shown = list(islice(remaining, _ROWS_SHOWN))
    more = sum(1 for _ in remaining)
    say("", f"{title}: {len(shown) + more:,}")
    if shown:
        say_table(header, shown)
    if more:
        say(f"... and {more:,} more, which --json lists")


def _say_state(inquiry: Inquiry) -> None:
    from prefix_ledger.audit.history.replay import keys_by_state

    for view in ("checkpoints", "rollouts", "calls"):
        rows = list(inquiry.rows(view))[::-1] if view == "checkpoints" else inquiry.rows(view)
        _say_some(view.capitalize(), _COLUMNS[view], ([row[name] for name in _COLUMNS[view]] for row in rows))
    if redo := sorted(inquiry.rows("redo"), key=itemgetter("position")):
        _say_some("To learn from again", _COLUMNS["redo"], map(itemgetter(*_COLUMNS["redo"]), redo))
    groups = keys_by_state(inquiry.state)
    say("", f"Keys: {sum(group[2] for group in groups):,}")
    if groups:
        say_table(("state", "reason", "keys", "bytes"), ((*group[:3], size(group[3])) for group in groups))


def _change_row(columns: Sequence[str], before: dict[str, Any] | None, after: dict[str, Any] | None) -> list[object]:
    if before is None or after is None:
        return ["added" if before is None else "removed", *((before or after or {})[name] for name in columns)]
    cells = (after[name] if before[name] == after[name] else f"{before[name]} -> {after[name]}" for name in columns)
    return ["changed", *cells]


def _say_changes(inquiry: Inquiry) -> None:
    for view, columns in _COLUMNS.items():
        rows = (_change_row(columns, before, after) for before, after in inquiry.changes(view))
        _say_some(f"Changes to {view} since {inquiry.since}", ("change", *columns), rows)


def _standing(phase: Phase) -> str:
    if phase.state != "protected":
        return f"{phase.state} ({phase.ground})"
    holders = ["its call"] * phase.held_by_call + ["the redo log"] * phase.in_redo_log
    holders += [f"checkpoint {number}" for number in phase.checkpoints]
    return f"protected by {', '.join(holders)}"


def _say_story(story: Story, since: int) -> None:
    say("", f"Rollout {story.rollout}")
    say_table(
        ("position", "at", "launch", "attempt", "branch", "event", "call", "what"),
        (
            (s.position, _time(s.at), s.launch, s.attempt, "abandoned" if s.abandoned else "", s.type, s.call, s.what)
            for s in story.steps
            if s.position > since
        ),
    )
    if story.lives:
        say("", "Its keys")
        say_table(
            ("key", "kind", "call", "tokens", "since", "state"),
            (
                (k.key, k.kind, k.call, f"{k.start}-{k.end}", k.phases[-1].position, _standing(k.phases[-1]))
                for k in story.lives.values()
            ),
        )
