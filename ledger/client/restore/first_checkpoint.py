"""The checkpoint of the weights that a run starts from, and keeping a run's work while other first weights are tried.

Other first weights begin a new experiment, but they may be a slip of the hand. So the work is first *set aside* in a
checkpoint, which `keep` releases like any other once the new experiment has saved. Until then, a restart with the
earlier weights takes the work back, and goes forward with it.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

from prefix_ledger.client.learner import Learner
from prefix_ledger.client.link import RunLink
from prefix_ledger.client.restore import redo, snapshots
from prefix_ledger.client.restore.shards import contribute_nothing
from prefix_ledger.client.restore.target import Restart
from prefix_ledger.client.restore.unfinished_save import go_forward
from prefix_ledger.client.restore.weights import recorded_for
from prefix_ledger.client.sync_async import Steps, offload, wait
from prefix_ledger.core.commands import STAND_IN, Command
from prefix_ledger.core.fields import MAX_NUMBER
from prefix_ledger.postgres.queries.redo import SET_ASIDE, retirements_after
from prefix_ledger.postgres.queries.runs import RunRecord

_log = logging.getLogger("prefix_ledger")


def commit(
    run: RunLink, shards: list[str], asked: Restart, live: Sequence[Any] = (), then: Sequence[Command] = ()
) -> Steps[int | None]:
    """Commits it, if one is wanted, in a launch in which no call has begun. `then` goes in the same transaction.

    A stand-in gives the one fragment. Were the real shards to join for it, their workers would count as restarts.
    """
    if not asked.wants_first_checkpoint:
        return None
    version, evidence = asked.first_version, asked.weights and {"sketch": asked.weights.loaded}
    homes = {row.rollout: row.shard for row in live}
    standing_in = run.command("reshard", shards=[STAND_IN], moves=dict.fromkeys(homes, STAND_IN) or None)
    prepare = run.command("prepare", weight_version=version, label=asked.restore.get("label"), evidence=evidence)
    number: int = (yield from run.link.send([standing_in, prepare]))[1]["checkpoint"]
    yield from contribute_nothing(run, number, [STAND_IN])
    yield from run.send("reshard", shards=shards, moves=homes or None)
    yield from offload(snapshots.save, run, number)
    yield from run.link.send([run.command("commit", checkpoint=number), *then])
    return number


def _aside(run: RunLink) -> Any:
    retained = run.queries.retained_checkpoints()
    return next((row for row in reversed(retained) if row.label == SET_ASIDE and row.state == "committed"), None)


def set_aside(previous: RunLink, record: RunRecord) -> Steps[None]:
    """In a launch of its own. A second slip that has trained on nothing does not take the first one's place."""
    aside = yield from offload(_aside, previous)
    if not record.redo or record.finished or record.keep == 1 or record.head in (None, aside and aside.checkpoint):
        return
    if not (yield from offload(previous.redo_queries.count_unsaved if aside else previous.queries.has_work)):
        return
    saved, began_with = yield from offload(recorded_for, previous, record.head)
    run, shards = yield from go_forward(previous, previous)
    yield from Learner(run, went_forward=True).before_saving()
    # A checkpoint leaves out the tokens of newer weights than its own.
    version = yield from offload(run.redo_queries.newest_version_before, MAX_NUMBER)
    evidence = {"sketch": began_with or saved, "launch": run.launch}
    number = (yield from run.send("prepare", weight_version=version, label=SET_ASIDE, evidence=evidence))["checkpoint"]
    yield from contribute_nothing(run, number, shards)
    # Nor does it have the order of the batches, so the events that follow its commit repeat that.
    order = (
        run.command("retire", rollout=name, outcome=batch.outcome, batch=batch.number)
        | ({} if place else {"evidence": {**batch.evidence, "position": batch.position}})
        for batch in (yield from offload(redo.stored_batches, run))
        for place, name in enumerate(batch.names)
    )
    yield from run.link.send([run.command("commit", checkpoint=number), *order])
    _log.warning("run %s sets its work aside, for a restart with the earlier weights before the next save", run.name)


def spare_what_is_aside(run: RunLink) -> Steps[None]:
    """In a launch from scratch. The first checkpoints of slips would otherwise use up `keep`."""
    if aside := (yield from offload(_aside, run)):
        retained = yield from offload(run.queries.retained_checkpoints)
        yield from _release(run, [row.checkpoint for row in retained if row.checkpoint > aside.checkpoint])


def give_up_what_is_aside(run: RunLink) -> Steps[None]:
    """Before `finish`. Nothing takes it back afterwards, and `run.checkpoints()` does not list it for release."""
    retained = yield from offload(run.queries.retained_checkpoints)
    yield from _release(run, [row.checkpoint for row in retained if row.label == SET_ASIDE])


def _release(run: RunLink, checkpoints: list[int]) -> Steps[None]:
    """A refusal is no matter: `keep` has released that one already, or an operator has pinned it."""
    if checkpoints:
        yield from wait(run.link.batcher.submit([run.command("release", checkpoint=each) for each in checkpoints]))


def take_back(previous: RunLink, record: RunRecord, asked: Restart) -> Steps[bool]:
    """Makes the run as it was before its work was set aside, if that is of the loaded weights."""
    aside = yield from offload(_aside, previous)
    if not (aside and asked.weights and asked.wants_first_checkpoint) or record.finished:
        return False
    prepared, evidence = yield from offload(previous.redo_queries.preparation, aside.checkpoint)
    if not asked.weights.are_loaded(evidence["sketch"]):
        return False
    earlier = RunLink(previous.link, record, evidence["launch"])
    order = yield from offload(retirements_after, previous.link.database, record.id, prepared, earlier.launch)
    yield from previous.link.send([{"op": "restore", "run": record.name, "checkpoint": aside.checkpoint}])
    run, shards = yield from go_forward(previous, earlier)
    live = yield from offload(run.queries.live)
    yield from commit(run, shards, asked, live, [run.command("retire", **fields) for fields in order])
    yield from _release(run, [aside.checkpoint])
    _log.warning("run %s takes back the work of these weights, and gives up what it did with other ones", run.name)
    return True
