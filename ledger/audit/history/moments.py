"""What `prefix-ledger replay` shows: a moment, what changed since an earlier one, and one rollout's story."""

from __future__ import annotations

from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from prefix_ledger.audit.history.fold import MISFITS, Fold, misfit
from prefix_ledger.audit.history.replay import VIEWS, Moment, State
from prefix_ledger.audit.history.source import Event, History
from prefix_ledger.audit.history.story import Stories, Story
from prefix_ledger.core.errors import UsageError
from prefix_ledger.core.views import Row

IDENTITY = {
    "protection": ("key",),
    "rollouts": ("rollout",),
    "calls": ("rollout", "call"),
    "checkpoints": ("checkpoint",),
    "redo": ("rollout",),
}


class Inquiry:
    """Folds the events up to a moment. With a rollout, rows of other rollouts are left out."""

    event: Event  # the last one applied

    def __init__(self, history: History, moment: Moment, since: int | None = None, rollout: str | None = None) -> None:
        fold = Fold()
        self.state = State(history.run, fold)
        self.since, self.rollout = since, rollout
        self._before: dict[str, dict[Any, Row]] = {view: {} for view in VIEWS}
        stories = None if rollout is None else Stories([rollout])
        for event in moment.events(history, fold.state):
            fold.apply(event)
            self.event = event
            if stories is not None:
                try:
                    stories.see(event, fold.state)
                except MISFITS:
                    raise misfit(event) from None
            if event.position == since:
                self._before = {view: self._by_identity(view) for view in VIEWS}
        position = self.state.position
        if not position:
            raise UsageError(f"run {history.run!r} has no events")
        if since is not None and not 0 <= since <= position:
            raise UsageError(f"--since must be from 0 to {position}, where this replay stops")
        self.story: Story | None = None if stories is None else stories.finished()[0]
        if self.story is not None and not self.story.steps:
            raise UsageError(f"no event up to position {position} names the rollout {rollout!r}")

    def rows(self, view: str, deleted_after: int = 0) -> Iterator[Row]:
        rows = self.state.protection(deleted_after=deleted_after) if view == "protection" else VIEWS[view](self.state)
        if self.rollout is None or view == "checkpoints":
            return rows
        return (row for row in rows if row["rollout"] == self.rollout)

    def _by_identity(self, view: str) -> dict[Any, Row]:
        identity = itemgetter(*IDENTITY[view])
        return {identity(row): row for row in self.rows(view, self.state.position)}

    def changes(self, view: str) -> Iterator[tuple[Row | None, Row | None]]:
        """Each row that differs, as it was at `since` and as it is now. None stands for no row."""
        identity, gone = itemgetter(*IDENTITY[view]), self._before[view].copy()
        for row in self.rows(view, self.since or 0):
            if (before := gone.pop(identity(row), None)) != row:
                yield before, row
        for before in gone.values():
            yield before, None
