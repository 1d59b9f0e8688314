"""A run as one HTML page that needs nothing else."""

from __future__ import annotations

import gzip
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
from itertools import accumulate, islice
from pathlib import Path
from string import Template
from typing import Any

from prefix_ledger.audit.history.fold import MISFITS, misfit
from prefix_ledger.audit.history.source import History
from prefix_ledger.audit.history.story import Stories, Story
from prefix_ledger.audit.report.rollout_detail import detail
from prefix_ledger.audit.report.rollout_list import COLUMNS, RolloutList
from prefix_ledger.audit.report.timeline import Slice, Timeline
from prefix_ledger.core.errors import UsageError
from prefix_ledger.runtime.groups import in_groups
from prefix_ledger.runtime.whole_files import holds_something, written_whole

# Every rollout is listed. The page has the events of as many as fit in this number, which bounds the memory that making
# it takes, and of `_UNPACKED` in any case. The rest are compressed in bundles, which the browser unpacks as needed.
_DETAILED_EVENTS = 250_000
_UNPACKED = 40
_ROLLOUTS_A_BUNDLE = 200
_ROWS_OF_A_SAMPLE = 300  # steps, and as many phases of keys
_ROWS_OF_A_CHOICE = 10_000
_SCRIPTS = ("elements.js", "chart.js", "words.js", "drawings.js", "rollouts.js", "report.js")
_DOCTYPE = b"<!doctype html"
_SERIES = [field.name for field in fields(Slice) if field.name != "tokens"]


@dataclass(frozen=True)
class _Survey:
    start: datetime
    seconds: float
    rollouts: list[str]


def write_report(history: History, file: str | os.PathLike[str], rollouts: Sequence[str] = ()) -> int:
    """Writes the page and returns its size. It replaces an earlier page, but no other kind of file."""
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
    """Reads the log once without applying it, to find the run's length and choose the rollouts to follow."""
    start = end = None
    trouble: Counter[str] = Counter()
    events: Counter[str] = Counter()
    for raw in history.raw():
        start, end = start or raw.at, max(end or raw.at, raw.at)
        if raw.rollout is None:
            continue
        events[raw.rollout] += 1
        if raw.code is not None or raw.op in ("consume", "supersede"):
            trouble[raw.rollout] += 1
    if start is None or end is None:
        raise UsageError(f"run {history.run!r} has no events")
    if unseen := set(chosen) - events.keys():
        raise UsageError(f"no event of run {history.run!r} names the rollout {min(unseen)!r}")
    ranked = sorted(events, key=trouble.__getitem__)[::-1]  # among equals, the newest first
    fitting = bisect_right(list(accumulate(map(events.__getitem__, ranked))), _DETAILED_EVENTS)
    return _Survey(start, (end - start).total_seconds(), [*chosen, *ranked[: max(fitting, _UNPACKED)]])


def summarise(history: History, chosen: Sequence[str] = ()) -> dict[str, Any]:
    """Gives all the data that the page shows."""
    present = history.present()  # before the reading, during which the job goes on
    survey = _survey(history, chosen)
    timeline, stories = Timeline(history.last, survey.start, survey.seconds), Stories(survey.rollouts)
    state, listed = timeline.fold.state, RolloutList()
    for event in history.events():
        try:
            listed.see(event, state)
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

    def place(at: datetime | None) -> dict[str, float] | None:
        return None if at is None else {"time": (at - survey.start).total_seconds()}

    details = (
        detail(story, survey.start, _ROWS_OF_A_CHOICE if story.rollout in chosen else _ROWS_OF_A_SAMPLE)
        for story in told
    )
    return {
        "run": history.run,
        "made": place(present.now if present else datetime.now(UTC)),
        "from_export": present is None,
        "last_heard": place(present.last_heard if present else None),
        "last_of_the_job": timeline.last_of_the_job,
        "redo": state.redo,
        "safe": asdict(recoveries.safe(state)),
        "held": sorted(state.holds),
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
        "refusals": [vars(group) for group in sorted(timeline.refusals.values(), key=lambda group: -group.count)],
        "list": {"columns": COLUMNS, "rows": list(listed.rows(state))},
        "rollouts": list(islice(details, len(chosen) + _UNPACKED)),
        "bundles": list(map(_bundle, in_groups(details, _ROLLOUTS_A_BUNDLE))),
    }


def _bundle(details: list[dict[str, Any]]) -> dict[str, Any]:
    packed = gzip.compress(json.dumps(details, separators=(",", ":")).encode(), 6, mtime=0)
    return {"names": [each["name"] for each in details], "gzip": b64encode(packed).decode()}


def _undone(story: Story) -> int:
    return sum(step.abandoned and step.type in ("cut", "seal") for step in story.steps)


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
