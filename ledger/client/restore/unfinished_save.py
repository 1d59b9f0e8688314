"""Restarting from weights that were saved whole, although their checkpoint was aborted afterwards.

A job cannot know whether a save that raised has left whole weights. It aborts that checkpoint when it opens the next,
and the redo log still has all that is needed to make it again.
"""

from __future__ import annotations

from typing import Any

from prefix_ledger.client.learner import Learner
from prefix_ledger.client.link import RunLink
from prefix_ledger.client.restore import redo
from prefix_ledger.client.restore.shards import contribute_nothing
from prefix_ledger.client.sync_async import Steps, offload


def go_forward(previous: RunLink, like: RunLink) -> Steps[tuple[RunLink, list[str]]]:
    """Opens a launch for the client's own use, with the notes of the launch `like`. Gives it and its shards."""
    notes = yield from offload(like.notes)
    going_forward = {"op": "restore", "run": previous.name, "forward": True, "meta": notes.added_to()}
    [opened] = yield from previous.link.send([going_forward])
    return RunLink(previous.link, (yield from offload(previous.record)), opened["launch"]), opened["shards"]


def make_again(previous: RunLink, aborted: Any) -> Steps[int]:
    """In a launch of its own, which goes forward and retires what those weights learned from. Gives the new head."""
    run, shards = yield from go_forward(previous, previous)
    undone = yield from offload(run.redo_queries.undone_retirements)
    learned = redo.by_batch(row for row in undone if row.launch == aborted.launch and row.position < aborted.prepared)
    yield from run.link.send(
        run.command("retire", rollout=name, outcome=batch.outcome, batch=batch.number)
        for batch in learned
        for name in batch.names
    )
    yield from Learner(run, went_forward=True).before_saving()
    evidence = (yield from offload(run.redo_queries.preparation, aborted.checkpoint)).evidence
    as_it_was = {"weight_version": aborted.weight_version, "label": aborted.label, "meta": aborted.meta}
    number: int = (yield from run.send("prepare", **as_it_was, evidence=evidence))["checkpoint"]
    yield from contribute_nothing(run, number, shards)
    yield from run.send("commit", checkpoint=number)
    return number
