"""Writing Gym's rows. Whatever arrives during one round shares the next: one look, one pack and one transaction."""

from __future__ import annotations

import time
from collections import defaultdict
from contextlib import suppress
from functools import cache
from itertools import islice

from prefix_ledger.client.link import RunLink
from prefix_ledger.core import errors
from prefix_ledger.core.commands import Answer, Command
from prefix_ledger.core.rules.checks import is_checkpoint_due
from prefix_ledger.core.validation import validate
from prefix_ledger.integrations.gym.commands import RolloutCommands, Seen, Write, begin_and_seal, is_new
from prefix_ledger.integrations.gym.rows import ATTEMPT_CALL
from prefix_ledger.postgres.queries.sealed_calls import SealedCalls
from prefix_ledger.runtime.batching import Batching
from prefix_ledger.runtime.retry import retrying
from prefix_ledger.runtime.threads import Future
from prefix_ledger.stores.pack import Writer

# A write is at most 9 commands, so a round fits one transaction, and no checkpoint sees a call between begin and seal.
_WRITES_AT_ONCE = 1800
# No shard of this name joins, so the collector takes these packs' writer for alive until the launch is over.
_PACK_WRITER = "nemo-gym.capture"
_WORTH_ANOTHER_LOOK = (
    errors.RolloutExists,
    errors.StaleAttempt,
    errors.CallTaken,
    errors.PrefixAvailable,
    errors.KeyReused,
    errors.CheckpointDue,
)


def look(calls: SealedCalls, names: set[str]) -> dict[str, Seen]:
    homes, rows = calls.outline(names, ATTEMPT_CALL)
    seen = {home.rollout: Seen(home.shard, home.attempt) for home in homes}
    for row in rows:
        seen[row.rollout].calls[row.call] = row.admission
        if row.meta is not None:
            seen[row.rollout].gym_attempt = row.meta.get("attempt")
    return seen


class RowWriter:
    def __init__(self, run: RunLink, calls: SealedCalls, shard: str) -> None:
        self._run, self._calls, self._shard = run, calls, shard
        self._rounds = Batching(self._round)
        self._unanswered: set[Future[None]] = set()

    def submit(self, write: Write) -> Future[None]:
        for row in write.rows:  # a seal that was invalid would leave its call begun
            for command in begin_and_seal(self._run, write.attempt.rollout, 1, row, "key"):
                validate(command)
        self._rounds.put(write)
        self._unanswered.add(done := write.done)
        done.add_done_callback(lambda _: self._unanswered.discard(done))
        return done

    def close(self) -> None:
        """Returns once every write so far has its answer."""
        for done in list(self._unanswered):
            with suppress(Exception):  # it is for the write's own caller
                done.result()

    def _round(self, waiting: list[Write]) -> list[Write]:
        for first in range(0, len(waiting), _WRITES_AT_ONCE):
            self._try(waiting[first : first + _WRITES_AT_ONCE])
        return [write for write in waiting if not write.done.done()]

    def _try(self, writes: list[Write]) -> None:
        try:
            if plans := self._plan(writes):
                self._carry_out(plans)
        except Exception as error:
            for write in writes:
                if not write.done.done():
                    write.done.set_exception(error)
        for write in writes:
            if not write.done.done() and write.obstacle and time.monotonic() > write.deadline:
                write.done.set_exception(write.obstacle)

    def _plan(self, writes: list[Write]) -> list[RolloutCommands]:
        """Answers the writes that need no command. One that could clash with another in this round waits for it."""
        seen = look(self._calls, {write.attempt.rollout for write in writes})
        shard_status = cache(self._run.queries.shard_status)
        chosen: defaultdict[str, dict[str, Write]] = defaultdict(dict)
        for write in writes:
            rollout, version = seen.get(write.attempt.rollout), write.rows[0].weight_version
            try:
                if (now := shard_status(rollout.shard if rollout else self._shard)).launch != self._run.launch:
                    self._run.require_current()
                if not is_new(write, rollout):
                    write.done.set_result(None)
                    continue
            except (errors.Refusal, errors.UsageError) as error:
                write.done.set_exception(error)
                continue
            if rollout and is_checkpoint_due(version, now.weight_version):
                write.obstacle = errors.CheckpointDue(f"checkpoint {now.checkpoint} awaits shard {rollout.shard!r}")
                continue
            others = chosen[write.attempt.rollout]
            if next(iter(others.values()), write).attempt == write.attempt:
                others.setdefault(write.model_call_id, write)
        return [
            RolloutCommands(self._run, self._shard, seen.get(name), list(group.values()))
            for name, group in chosen.items()
        ]

    def _carry_out(self, plans: list[RolloutCommands]) -> None:
        run = self._run
        members, writer = [row.member for plan in plans for row in plan.rows], Writer(run.launch, _PACK_WRITER, 1)
        keys = iter(retrying(run.link.retry, lambda: run.folder().write("terminal", writer, members)))
        groups = [plan.commands(list(islice(keys, len(plan.rows)))) for plan in plans]
        answers = iter(self._send([command for group in groups for command in group]))
        outcomes = [list(zip(group, islice(answers, len(group)), strict=True)) for group in groups]
        self._tidy(plans, outcomes)
        for plan, outcome in zip(plans, outcomes, strict=True):
            # A row counts only beside its own attempt's claim, so one refusal puts all of a rollout's in doubt.
            refusal = next((errors.refusal_from(answer) for _, answer in outcome if not answer["ok"]), None)
            for write in plan.writes:
                if refusal is None:
                    write.done.set_result(None)
                elif isinstance(refusal, _WORTH_ANOTHER_LOOK):
                    write.obstacle = refusal
                else:
                    write.done.set_exception(refusal)

    def _tidy(self, plans: list[RolloutCommands], outcomes: list[list[tuple[Command, Answer]]]) -> None:
        """Undoes what refused seals left: payloads that would pin their pack, and calls that would fail a fragment."""
        commands: list[Command] = []
        refused: list[str] = []
        for plan, outcome in zip(plans, outcomes, strict=True):
            begun = {command["call"] for command, answer in outcome if command["op"] == "begin" and answer["ok"]}
            seals = [command for command, answer in outcome if command["op"] == "seal" and not answer["ok"]]
            refused += [seal["key"] for seal in seals]
            if any(seal["call"] in begun for seal in seals):
                commands.append(plan.supersede(carry=True, reason="a captured call could not be sealed"))
        if refused:
            self._send([*commands, {"op": "condemn", "run": self._run.exact_name, "keys": refused}])

    def _send(self, commands: list[Command]) -> list[Answer]:
        batcher = self._run.link.batcher
        return batcher.submit([{**command, "id": batcher.new_id()} for command in commands]).result()
