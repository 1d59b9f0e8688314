"""Working out what an operator's command would free, and then sending it."""

from __future__ import annotations

from dataclasses import dataclass

from prefix_ledger.audit.live.public_views import RunViews
from prefix_ledger.core.commands import Command
from prefix_ledger.core.errors import CheckpointUnavailable, RunReadOnly, UsageError, refusal_from
from prefix_ledger.core.rules.decisions import decide
from prefix_ledger.core.state import Checkpoint, RunState
from prefix_ledger.core.validation import validate
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.write.journal import Journal

_ONLY_HELD_BY = """
SELECT count(*) AS keys, coalesce(sum(bytes), 0) AS bytes FROM (
    SELECT max(bytes) AS bytes FROM ledger.holders WHERE run = :run GROUP BY key
    HAVING bool_and(CASE holder WHEN 'checkpoint' THEN checkpoint = :checkpoint ELSE :rollouts END)
) AS freed
"""
_KEPT_BY_HOLDS = """
SELECT coalesce(sum(keys), 0) AS keys, coalesce(sum(bytes), 0) AS bytes
FROM ledger.storage WHERE run = :run AND holder = 'hold'
"""
_CHECKPOINT = "SELECT state, pinned FROM ledger.checkpoints WHERE run = :run AND checkpoint = :number"


@dataclass(frozen=True)
class Preview:
    """A command, and the keys that it lets the collector delete, as the run stood. A live run goes on changing."""

    command: Command
    summary: str
    keys: int
    bytes: int


def send(database: Database, command: Command) -> None:
    with Journal(database) as journal:
        [answer] = journal.apply([command])
    if not answer["ok"]:
        raise refusal_from(answer)


def release(views: RunViews, checkpoint: int) -> Preview:
    run = views.about("launch, finished, head")
    command = _acceptable(views, op="release", checkpoint=checkpoint, launch=None if run["finished"] else run["launch"])
    head = ", which is the run's head" if checkpoint == run["head"] else ""
    return _preview(
        views, command, f"Releases checkpoint {checkpoint}{head}. It can never be restored again", checkpoint
    )


def unpin(views: RunViews, checkpoint: int) -> Preview:
    command = _acceptable(views, op="pin", checkpoint=checkpoint, pinned=False)
    return _preview(views, command, f"Unpins checkpoint {checkpoint}, so that any commit may release it", checkpoint)


def abort(views: RunViews, checkpoint: int | None) -> Preview:
    run = views.about("launch, open_checkpoint")
    number = run["open_checkpoint"] if checkpoint is None else checkpoint
    if number is None:
        raise CheckpointUnavailable(f"run {views.run!r} has no open checkpoint", {"state": None})
    command = _acceptable(views, op="abort", checkpoint=number, launch=run["launch"])
    return _preview(
        views, command, f"Aborts checkpoint {number}, so that the trainer's commit of it is refused", number
    )


def finish(views: RunViews) -> Preview:
    """It names the launch that was looked at, so it cannot end one that opens while the operator decides."""
    run = views.about("launch, open_checkpoint, rollouts, redo_rollouts")
    command = _acceptable(views, op="finish", launch=run["launch"])
    summary = f"Finishes launch {run['launch']}: fences the job and ends its live rollouts ({run['rollouts']:,})"
    if run["redo_rollouts"]:
        summary += f". It empties the redo log ({run['redo_rollouts']:,}), so the run can no longer go forward"
    return _preview(views, command, summary, run["open_checkpoint"] or 0, rollouts=True)


def unhold(views: RunViews, name: str) -> Preview:
    command = _acceptable(views, op="hold", name=name, held=False)
    names = [hold["name"] for hold in views.holds()]
    if name not in names:
        raise UsageError(f"run {views.run!r} has no hold {name!r}; it has {', '.join(map(repr, names)) or 'none'}")
    if len(names) > 1:
        return Preview(command, f"Lifts the hold {name!r}. Others still stop collection", 0, 0)
    return Preview(command, f"Lifts the hold {name!r}, the run's last", **views.rows(_KEPT_BY_HOLDS)[0])


def _preview(views: RunViews, command: Command, summary: str, checkpoint: int, *, rollouts: bool = False) -> Preview:
    return Preview(command, summary, **views.rows(_ONLY_HELD_BY, checkpoint=checkpoint, rollouts=rollouts)[0])


def _acceptable(views: RunViews, **fields: object) -> Command:
    """Raises the refusal that the command would meet now, so that nobody is asked to confirm it in vain."""
    command = validate({"run": views.run, **fields})
    run = views.about("mode, launch, finished, head")
    if run["mode"] != "live":
        raise RunReadOnly(f"run {views.run!r} is {run['mode']}")
    state = RunState(launch=run["launch"], finished=run["finished"], head=run["head"])
    if "checkpoint" in command and (found := views.first(_CHECKPOINT, number=command["checkpoint"])):
        number = command["checkpoint"]
        state.checkpoints[number] = Checkpoint(number, 0, None, 0, None, None, 0, [], found["state"], found["pinned"])
    if not (answer := decide(state, command).answer)["ok"]:
        raise refusal_from(answer)
    return command
