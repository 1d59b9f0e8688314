"""The trainer's side of a redo: recording what each step learned, and ending the redo when a step differs.

The same batches in the same order rebuild the same weights. Once the job learns anything else, the tokens that came
forward from later weights belong to a history that will not happen, and must not pass for fresh ones. Nothing is given
up before that, so a change that turns out harmless costs nothing.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from prefix_ledger.client.link import RunLink
from prefix_ledger.client.restore import redo
from prefix_ledger.client.restore.redo import Batch, Batches, RedoOrder, StoredBatch
from prefix_ledger.client.restore.weights import WeightWatch
from prefix_ledger.client.sync_async import Steps, offload
from prefix_ledger.client.worker.operations import end_redo, open_calls
from prefix_ledger.client.worker.operations.open_calls import Opening
from prefix_ledger.client.worker.state import CallState
from prefix_ledger.client.worker.writer import ShardWriter
from prefix_ledger.core.commands import Command, Outcome
from prefix_ledger.core.fields import MAX_NUMBER

_log = logging.getLogger("prefix_ledger")
_UNPROTECTED = "unprotected"  # in place of a batch's digest, so that no redo takes the batch for the same


class _Rebuilt(NamedTuple):
    """How far the job has come. The weights that made a newer token are not there yet."""

    version: int
    position: int  # stands in for the version, for the calls that gave none


class Learner:
    """`writer` is the shard in this process, if it has one. Its calls tell which weights the job says that it has.

    A trainer whose workers make the calls says so itself, in `stated_version`. One that `follows` is in such a worker,
    and has to ask the ledger how far the trainer has come. `drift` is that of the last step which was compared.
    """

    def __init__(
        self, run: RunLink, went_forward: bool, weights: WeightWatch | None = None, writer: ShardWriter | None = None
    ) -> None:
        self._run, self._weights, self._order = run, weights, RedoOrder(run)
        self.writer, self.follows = writer, False
        self.stated_version: int | None = None
        self.drift: float | None = None
        self._is_redoing = went_forward
        self._ended: list[str] = []  # why, once it has. The lists that `batches` has given share this
        self._whole: dict[int, bool] = {}  # by position, for the batches that `batches` has looked at
        self._steps_redone = 0
        self._loaded_version: int | None = None
        self._has_gone_on = self._has_warned = False

    def _upcoming(self) -> Steps[StoredBatch | None]:
        if self._is_redoing and not self._order.is_read:
            yield from offload(self._order.read)
        elif self.follows and self._order.upcoming:
            yield from offload(self._order.follow)
        return self._order.upcoming

    @property
    def claimed_version(self) -> int | None:
        """That of the newest weights which the job says that it has."""
        claims = self.stated_version, self.writer.newest_version if self.writer else None
        return max((version for version in claims if version is not None), default=None)

    def next_batch(self) -> Steps[Batch | None]:
        """The stored batch that is to be retired next. It need not be whole, since workers make what it lacks."""
        if not self._is_redoing:
            return None
        yield from self._upcoming()
        if stored := self._order.first_waiting():
            return Batch(stored.outcome, self._order.still_waiting(stored))
        if reason := (yield from self._passes_over_a_step()):
            yield from self.end(reason)
        return None

    def next_step(self) -> Steps[list[Batch]]:
        """As with `next_batch`, they need not be whole."""
        return self._order.up_to_the_next_step() if (yield from self._upcoming()) else []

    def was_dropped(self, name: str) -> Steps[bool]:
        """Whether the redo has yet to drop this rollout again. Only for such a rollout is the ledger asked."""
        if not self._order.is_read:
            yield from self._upcoming()
        if not any(batch.outcome == "dropped" for batch in self._order.batches_of([name])):
            return False
        return name in (yield from offload(self._run.redo_queries.waiting, [name]))

    def _before(self, batch: StoredBatch | None) -> Steps[_Rebuilt]:
        """A batch is retired before the weights that learned from it generate, so no earlier token is theirs."""
        position = MAX_NUMBER if batch is None else batch.position
        version = yield from offload(self._run.redo_queries.newest_version_before, position)
        return _Rebuilt(version if batch is None else max(version, batch.evidence.get("version", 0)), position)

    def batches(self) -> Steps[list[Batch]]:
        """Up to the first that is no longer what was learned from. The redo ends when the job gets there."""
        if not self._is_redoing:
            return []
        stored = yield from offload(self._order.read)
        found = yield from offload(self._whole_ones, stored)
        yield from offload(self._run.require_current)
        self._is_redoing = bool(stored)
        yield from self._end_at_a_broken_batch()
        return [] if self._ended else Batches(found, self._ended)

    def _whole_ones(self, stored: list[StoredBatch]) -> list[Batch]:
        found = []
        for batch in stored:
            if (
                batch.outcome == "trained"
                and batch.position not in self._whole
                and (batch.evidence or self._run.learns())
            ):
                self._whole[batch.position] = batch.is_whole(self._run.redo_queries.contents(batch.names))
            if not self._whole.get(batch.position, True):
                break
            found.append(Batch(batch.outcome, list(batch.names)))
        return found

    def _end_at_a_broken_batch(self) -> Steps[None]:
        if (batch := self._order.upcoming) and not self._whole.get(batch.position, True):
            is_outdated = batch.position in (yield from offload(self._run.outdated))
            fault = "has the rewards of another fingerprint" if is_outdated else "is no longer as it was learned from"
            yield from self.end(f"the stored batch of {batch.names[0]!r} {fault}")

    def without_those_to_redo(self, names: list[str]) -> Steps[list[str]]:
        """Less those that came back from the redo log, and those that have tokens of weights not yet rebuilt."""
        if not self._is_redoing:
            return names
        names = [name for name in names if not self._order.batches_of([name])]
        if not names or (upcoming := self._order.upcoming) is None:
            return names
        rebuilt = yield from self._before(upcoming)
        later = {row.rollout for row in (yield from offload(self._run.redo_queries.later_calls, *rebuilt, names))}
        return [name for name in names if name not in later]

    def retire(self, commands: list[Command], outcome: Outcome) -> Steps[None]:
        """Sends the `retire`s of one batch with their evidence, behind an `end_redo` if the batch departs."""
        names = [command["rollout"] for command in commands]
        upcoming = yield from self._upcoming()
        if self._order.departure(outcome, names):  # perhaps only from what this handle knew
            yield from offload(self._order.read)
            upcoming = self._order.upcoming
        reason = self._order.departure(outcome, names)
        evidence: dict[str, Any] = {}
        if outcome == "trained" and ((upcoming and upcoming.evidence) or (yield from offload(self._run.learns))):
            evidence = yield from self._evidence(names)
            if reason is None and upcoming:
                reason = yield from self._compare(evidence, upcoming)
            elif reason is None:
                reason = yield from self._passes_over_a_step()
            commands[0]["evidence"] = evidence
        if reason and (yield from offload(self._are_current, commands)):
            for command in commands:
                command["attempt"] = None  # `end_redo` may supersede it
            yield from self.end(reason, then=commands, drift=evidence.get("drift"), learned=names)
            return
        yield from self._run.link.send(commands)
        self._order.note_retired(names)
        if upcoming and outcome == "trained":
            if self._loaded_version is None:
                self._loaded_version = yield from offload(self._run.redo_queries.newest_version_before, 0)
            self._steps_redone += 1
            yield from self._note_step_redone(evidence.get("drift"))

    def retire_late(self, commands: list[Command], outcome: Outcome, version: int | None) -> Steps[None]:
        """For a batch that ended during an outage. Nobody has compared its step, and no later redo can repeat it."""
        if outcome == "trained":
            yield from self.end_if_behind()
            commands[0]["evidence"] = {"digest": _UNPROTECTED} | ({} if version is None else {"version": version})
        yield from self._run.link.send(commands)
        self._order.note_retired([command["rollout"] for command in commands])

    def end_if_behind(self) -> Steps[None]:
        if (yield from self._upcoming()):
            yield from self.end("the job has gone on during an outage")

    def _are_current(self, commands: list[Command]) -> bool:
        """A `retire` that the ledger will refuse has taught the weights nothing that it knows of."""
        rows = self._run.redo_queries.contents([command["rollout"] for command in commands])
        attempts = {row.rollout: row.attempt for row in rows}
        return any(
            each["rollout"] in attempts and each["attempt"] in (None, attempts[each["rollout"]]) for each in commands
        )

    def _evidence(self, names: list[str]) -> Steps[dict[str, Any]]:
        evidence: dict[str, Any] = {} if self._weights is None else {"sketch": self._weights.sketch()}
        contents = yield from offload(self._run.redo_queries.contents, names)
        if self.writer is not None:
            for row in contents:  # the job cannot have learned from a result that it could not read
                for call in self.writer.unreadable_results.pop(row.rollout, ()):
                    row.calls.pop(call, None)
        if self.claimed_version is not None:
            evidence["version"] = self.claimed_version
        return {**evidence, "digest": redo.batch_digest(contents)}

    def _compare(self, evidence: dict[str, Any], stored: StoredBatch) -> Steps[str | None]:
        """Why this step is not the stored one, if it is not. The drift is added to the evidence."""
        drift = None
        if self._weights is not None and "sketch" in stored.evidence:
            drift = self.drift = evidence["drift"] = self._weights.drift(evidence["sketch"], stored)
        if stored.evidence.get("digest", evidence["digest"]) != evidence["digest"]:
            return f"the tokens or results in the batch of {stored.names[0]!r} are not those learned from before"
        if self._weights is not None and drift is not None:
            limit = self._weights.max_drift
            return None if drift <= limit else f"this step gave other weights (drift {drift:.3g}, limit {limit:g})"
        if stored.position in (yield from offload(self._run.outdated)):
            return "the fingerprint has changed, and no sketch shows that the weights are the same"
        if "sketch" in stored.evidence and not self._has_warned:
            self._has_warned = True
            _log.warning("run %s recorded its weights, but this handle has no weights= to compare", self._run.name)
        return None

    def _passes_over_a_step(self) -> Steps[str | None]:
        """For the first step after the stored ones. Stored tokens cannot be from weights that have learned from it."""
        is_first, self._has_gone_on = self._is_redoing and not self._has_gone_on, True
        version = self.claimed_version
        if not is_first or version is None:
            return None
        later = yield from offload(self._run.redo_queries.later_calls, version, MAX_NUMBER)
        return "the job trains in a step where it did not before" if later else None

    def _note_step_redone(self, drift: float | None) -> Steps[None]:
        upcoming = self._order.upcoming
        measured = "" if drift is None else f", with a drift of {drift:.3g}"
        _log.info("run %s has %s%s", self._run.name, "redone a step" if upcoming else "caught up", measured)
        yield from self._end_at_a_broken_batch()
        yield from self._show_rebuilt_tokens()

    def _show_rebuilt_tokens(self) -> Steps[None]:
        """The job may hold on to a call from step to step, and never ask for it again."""
        if self.writer is not None and self.writer.ahead:
            upcoming = self._order.upcoming
            version = (yield from self._before(upcoming)).version if upcoming else None
            yield from open_calls.catch_up(self.writer, version, self)

    def before_calls(self, openings: Sequence[Opening]) -> Steps[None]:
        """Ends the redo if the job would be given tokens of weights that it claims and cannot have rebuilt."""
        if (upcoming := (yield from self._upcoming())) is None or "digest" not in upcoming.evidence:
            return
        reached = upcoming.evidence.get("version", 0)
        if self._loaded_version is not None and self._loaded_version + self._steps_redone > reached:
            reached += 1  # a job that generates while it trains may have been slower to use those weights last time
        doubtful = {
            (each.asked.rollout.name, each.asked.name): each.asked
            for each in openings
            if each.asked.name in each.asked.rollout.left
            and (each.asked.unversioned or each.asked.weight_version > reached)
        }
        if not doubtful:
            return
        rebuilt = yield from self._before(upcoming)
        rebuilt = rebuilt._replace(version=max(rebuilt.version, reached))
        for row in (yield from offload(self._run.redo_queries.later_calls, *rebuilt, {name for name, _ in doubtful})):
            if (call := doubtful.get((row.rollout, row.call))) and call.weight_version >= row.weight_version:
                yield from self.end(
                    f"the job asked for {call} before it had retired the batch of {upcoming.names[0]!r}"
                )
                return

    def had_begun(self, call: CallState) -> Steps[bool]:
        """Whether an earlier launch had begun this call by the step that the job is at."""
        if (upcoming := (yield from self._upcoming())) is None:
            return False
        return (
            yield from offload(self._run.redo_queries.was_begun_before, call.rollout.name, call.name, upcoming.position)
        )

    def before_declining(self, calls: list[CallState]) -> Steps[None]:
        """A job that gives up a trained rollout's tokens as too new does not mean to catch up with them."""
        if (yield from self._any_was_trained(call.rollout.name for call in calls)):
            yield from self.end(f"{calls[0]} starts afresh", min(call.weight_version for call in calls))

    def before_restarting(self, names: Collection[str]) -> Steps[bool]:
        """Ends the redo if any of these was trained on: once it is out of the redo log, nothing would show the gap."""
        if ends := (yield from self._any_was_trained(names)):
            yield from self.end("a rollout of the redo log starts again")
        return ends

    def _any_was_trained(self, names: Iterable[str]) -> Steps[bool]:
        if self._is_redoing:
            yield from offload(self._order.read)
        return any(batch.outcome == "trained" for batch in self._order.batches_of(names))

    def before_saving(self) -> Steps[dict[str, Any] | None]:
        """Gives the evidence for the `prepare`."""
        upcoming = yield from self._upcoming()
        # A checkpoint leaves out the tokens of later weights, and can tell them only by their version.
        if upcoming and (yield from offload(self._run.redo_queries.later_calls, MAX_NUMBER, upcoming.position)):
            yield from self.end("the job saves before it has caught up, and its calls give no weight_version")
        return None if self._weights is None else self._weights.at_a_checkpoint(self._order.upcoming)

    def end(
        self,
        reason: str,
        version: int | None = None,
        *,
        then: Sequence[Command] = (),
        drift: float | None = None,
        learned: Collection[str] = (),
    ) -> Steps[None]:
        """`version` is that of the newest weights that the job has rebuilt. `then` goes in the same transaction."""
        stored = filter(None, [(yield from self._upcoming()), *self._order.batches_of(learned)])
        rebuilt = yield from self._before(min(stored, key=lambda batch: batch.position, default=None))
        if version is None:
            claimed = self.claimed_version
            version = rebuilt.version if claimed is None else min(rebuilt.version, claimed)
        command = self._run.command("end_redo", weight_version=version, reason=reason)
        if (yield from offload(self._run.redo_queries.later_calls, MAX_NUMBER, rebuilt.position)):
            command["unversioned"] = {"after": rebuilt.position, "up_to": 0}
        if drift is not None:
            command["evidence"] = {"drift": drift}
        commands = [command, *then]
        answers = yield from (end_redo.send(self.writer, commands) if self.writer else self._run.link.send(commands))
        self._is_redoing = False
        self._ended.append(reason)
        self._order.clear()
        if len(self._ended) == 1 or answers[0]["rollouts"]:  # several tasks may have found the same departure
            _log.warning(
                "run %s ends its redo at weight version %d, because %s. %d rollouts with newer tokens start again",
                *(self._run.name, version, reason, answers[0]["rollouts"]),
            )
        yield from self._show_rebuilt_tokens()
