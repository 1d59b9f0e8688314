"""A run as one HTML page that needs nothing else."""

from __future__ import annotations

import json
import os
from base64 import b64encode
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from datetime import UTC, datetime
from hashlib import sha256
from html import escape
from importlib.resources import files
from itertools import accumulate
from pathlib import Path
from string import Template
from typing import Any

from prefix_ledger.audit.admin.output_file import holds_something, written_whole
from prefix_ledger.audit.history.fold import MISFITS, misfit
from prefix_ledger.audit.history.source import History
from prefix_ledger.audit.history.story import Stories, Story
from prefix_ledger.audit.report.timeline import Slice, Timeline
from prefix_ledger.audit.results import result_name
from prefix_ledger.core.errors import UsageError

SAMPLED_ROLLOUTS = 40
_ROWS_OF_A_SAMPLE = 300  # steps, and as many phases of keys
_ROWS_OF_A_CHOICE = 10_000
_CANDIDATES = 4096
_SCRIPTS = ("elements.js", "chart.js", "words.js", "drawings.js", "report.js")
_DOCTYPE = b"<!doctype html"
_SERIES = [field.name for field in fields(Slice) if field.name != "tokens"]


@dataclass(frozen=True)
class _Survey:
    start: datetime
    seconds: float
    rollouts: list[str]


def write_report(history: History, file: str | os.PathLike[str], rollouts: Sequence[str] = ()) -> int:
    """Gives the page's size. It replaces an earlier page, but no other kind of file."""
    path = Path(file)
    _require_replaceable(path)
    with written_whole(path, lambda _: _require_replaceable(path)) as draft:
        return draft.write(_page(summarise(history, rollouts)).encode())


def _require_replaceable(path: Path) -> None:
    if holds_something(path):
        try:
            with path.open("rb") as old:
                is_page = old.read(len(_DOCTYPE)).lower() == _DOCTYPE
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None
        if not is_page:
            raise UsageError(f"{path} exists, and is not an HTML page. Move it, or choose another name.")


def _survey(history: History, chosen: Sequence[str]) -> _Survey:
    """A first, quick reading, for the run's length and the rollouts that had most trouble."""
    start = end = None
    unseen = set(chosen)
    trouble: Counter[str] = Counter()
    ordinary: dict[str, None] = {}
    for raw in history.raw():
        start, end = start or raw.at, max(end or raw.at, raw.at)
        if raw.rollout is None:
            continue
        unseen.discard(raw.rollout)
        if raw.code is not None or raw.op in ("consume", "supersede"):
            trouble[raw.rollout] += 1
            if len(trouble) > _CANDIDATES:
                trouble = Counter(dict(trouble.most_common(SAMPLED_ROLLOUTS)))
        elif len(ordinary) < SAMPLED_ROLLOUTS:
            ordinary[raw.rollout] = None
    if start is None or end is None:
        raise UsageError(f"run {history.run!r} has no events")
    if unseen:
        raise UsageError(f"no event of run {history.run!r} names the rollout {min(unseen)!r}")
    sample = dict.fromkeys([*(name for name, _ in trouble.most_common(SAMPLED_ROLLOUTS)), *ordinary])
    return _Survey(start, (end - start).total_seconds(), [*chosen, *list(sample)[:SAMPLED_ROLLOUTS]])


def summarise(history: History, chosen: Sequence[str] = ()) -> dict[str, Any]:
    """All that the page knows."""
    survey = _survey(history, chosen)
    timeline, stories = Timeline(history.last, survey.start, survey.seconds), Stories(survey.rollouts)
    state = timeline.fold.state
    for event in history.events():
        try:
            timeline.apply(event)
            stories.see(event, state)
        except MISFITS:
            raise misfit(event) from None
    timeline.close_slice()
    recoveries = timeline.recoveries
    recoveries.close_launch()
    told = stories.finished()
    # The page opens on the first: a chosen one, else one that has an abandoned branch to show.
    told.sort(key=lambda story: (0, 0) if story.rollout in chosen else (1, -_undone(story)))
    return {
        "run": history.run,
        "start": survey.start.astimezone(UTC).isoformat(timespec="milliseconds"),
        "finished": state.finished,
        "head": state.head,
        "counts": timeline.counts,
        "totals": recoveries.totals,
        "series": {name: [getattr(each, name) for each in timeline.slices] for name in _SERIES},
        "last_delete": timeline.last_delete,
        "lanes": timeline.lanes(),
        "launches": list(timeline.launches),
        "holds": list(timeline.holds),
        "checkpoints": timeline.checkpoints(),
        "crashes": [asdict(recovery) for recovery in recoveries.latest],
        "refusals": [
            {name: getattr(group, name) for name in ("code", "count", "ops", "first", "last", "example")}
            for group in sorted(timeline.refusals.values(), key=lambda group: -group.count)
        ],
        "sampled": len(told) >= SAMPLED_ROLLOUTS and len(told) < timeline.counts["admit"],
        "rollouts": [
            _rollout(story, survey.start, _ROWS_OF_A_CHOICE if story.rollout in chosen else _ROWS_OF_A_SAMPLE)
            for story in told
        ],
    }


def _undone(story: Story) -> int:
    return sum(step.abandoned and step.type in ("cut", "seal") for step in story.steps)


def _rollout(story: Story, start: datetime, limit: int) -> dict[str, Any]:
    def for_page(columns: list[tuple[str, Any]]) -> dict[str, Any]:
        row = dict(columns)
        if (result := result_name(row.get("call"))) is not None:
            row |= {"call": result, "result": True}
        if "at" in row:
            row["time"] = round((row.pop("at") - start).total_seconds(), 4)
        return row

    lives = list(story.lives.values())
    fitting = bisect_right(list(accumulate(len(life.phases) for life in reversed(lives))), limit)
    return {
        "name": story.rollout,
        "step_count": len(story.steps),
        "key_count": len(story.lives),
        "steps": [asdict(step, dict_factory=for_page) for step in story.steps[-limit:]],
        "keys": [asdict(life, dict_factory=for_page) for life in lives[-max(1, fitting) :]],
    }


def _page(data: dict[str, Any]) -> str:
    def asset(name: str) -> str:
        return files(__package__).joinpath(name).read_text("utf-8")

    def allowed(source: str) -> str:
        return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"

    style, script = asset("report.css"), "".join(map(asset, _SCRIPTS))
    return Template(asset("report.html")).substitute(
        # Only this script and this style can run, and nothing can be fetched, whatever a name holds.
        policy=f"default-src 'none'; img-src data:; style-src {allowed(style)}; script-src {allowed(script)}",
        run=escape(data["run"]),
        style=style,
        script=script,
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )
