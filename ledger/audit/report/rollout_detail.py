"""One rollout's events and keys, shortened for the page so that its restarts stand out."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import asdict, replace
from datetime import datetime
from itertools import accumulate, groupby
from typing import Any

from prefix_ledger.audit.history.story import Step, Story
from prefix_ledger.core.once_format import result_name

_NEVER_CROWDED_OUT = ("restore", "join", "end_redo")


def detail(story: Story, start: datetime, limit: int) -> dict[str, Any]:
    """It has the latest `limit` steps, as many restarts from before those, and as many phases of keys."""

    def for_page(columns: list[tuple[str, Any]]) -> dict[str, Any]:
        row = dict(columns)
        if (result := result_name(row.get("call"))) is not None:
            row |= {"call": result, "result": True}
        if "at" in row:
            row["time"] = round((row.pop("at") - start).total_seconds(), 4)
        return row

    steps, lives = list(_with_cuts_folded(story)), list(story.lives.values())
    shown = [step for step in steps[:-limit] if step.type in _NEVER_CROWDED_OUT][-limit:] + steps[-limit:]
    fitting = bisect_right(list(accumulate(len(life.phases) for life in reversed(lives))), limit)
    return {
        "name": story.rollout,
        "steps_left_out": len(steps) - len(shown),
        "key_count": len(lives),
        "steps": [asdict(step, dict_factory=for_page) for step in shown],
        "keys": [asdict(life, dict_factory=for_page) for life in lives[-max(1, fitting) :]],
    }


def _with_cuts_folded(story: Story) -> Iterator[Step]:
    """A call's cuts with no other kind of step between them become one step, at the first one's position."""
    for (kind, _), steps in groupby(story.steps, lambda step: (step.type, step.abandoned)):
        if kind != "cut":
            yield from steps
            continue
        by_call: dict[str | None, list[Step]] = {}
        for step in steps:
            by_call.setdefault(step.call, []).append(step)
        for cuts in by_call.values():
            first, last = cuts[0], cuts[-1]
            (offset, _, oldest), (_, end, newest) = story.cuts[first.position], story.cuts[last.position]
            weights = oldest if oldest == newest else f"{oldest} to {newest}"
            what = f"tokens {offset} to {end}, weights {weights}, in {len(cuts):,} cuts up to position {last.position}"
            yield first if first is last else replace(first, what=what)
