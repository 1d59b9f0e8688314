"""Keeping a launch's shards alive and supplied with work."""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from prefix_ledger import Checkpoint, LedgerError, Run
from prefix_ledger.errors import UsageError
from prefix_ledger.jobs.generate.plan import Plan
from prefix_ledger.jobs.generate.prompts.table import Prompts
from prefix_ledger.jobs.generate.shards.pool import Advanced, Ended, Failed, Orders, Ready, ShardPool, Task, Waiting

MOST_RESTARTS = 5  # of one shard, with none of its work saved in between
_FIRST_PAUSE_SECONDS = 0.25
_QUEUED_PER_SLOT = 2


@dataclass
class _Member:
    orders: Orders
    capacity: int = 0  # 0 until it is first ready
    ready: bool = False
    places: set[int] = field(default_factory=set)  # of its rollouts that are not complete
    start_at: float | None = 0.0
    deaths: int = 0
    has_advanced: bool = False

    @property
    def room(self) -> int:
        return _QUEUED_PER_SLOT * self.capacity - len(self.places) if self.ready else 0


class Supervisor:
    """Rollouts go by their place in OUT. `complete` has those that wait to be written."""

    def __init__(self, plan: Plan, run: Run, pool: ShardPool, prompts: Prompts) -> None:
        self.job, self.plan, self.run, self.pool = prompts.job, plan, run, pool
        self._prompts, self._note = prompts, prompts.note
        self._order = plan.order
        orders = Orders(self.job, run.name, run.launch, "", plan.settings["model"], plan.started is None, plan.witness)
        self._members = {name: _Member(replace(orders, shard=name)) for name in run.shards}
        # What was written after the last checkpoint has come back from the redo log, and is written again.
        written = [name for _, names in run.redo() for name in names]
        self.complete = self._places([*run.completed(), *written])
        self._restored = self._places(run.live())
        self.waiting_for_server = False
        self.tokens = 0
        self.restarts = 0
        self.failure: LedgerError | None = None  # what the job must stop for, after a last checkpoint
        self.last_checkpoint: Checkpoint | None = None  # once it is open, no shard is given work

    @property
    def capacity(self) -> int:
        return sum(member.capacity for member in self._members.values())

    def tend(self, timeout: float) -> None:
        """Starts the shards that are due, and takes in their news."""
        for member in self._members.values():
            if member.start_at is not None and member.start_at <= time.monotonic():
                member.start_at = None
                self.pool.start(member.orders)
        for shard, news in self.pool.news(timeout):
            member = self._members[shard]
            match news:
                case Ready(capacity):
                    self._welcome(member, capacity)
                case Advanced(tokens, completed):
                    self.tokens += tokens
                    member.has_advanced = True
                    self._note_complete(member, self._places(completed))
                    self.waiting_for_server = False
                case Waiting(cause):
                    if not self.waiting_for_server:
                        self._note(self.job.waiting_note(cause))
                    self.waiting_for_server = True
                case Failed(error, draining):
                    if not draining:
                        raise self.failure or error
                    self.failure = self.failure or error
                case Ended(how):
                    self._bury(member, how)

    def _places(self, rollouts: Iterable[str]) -> set[int]:
        return set(map(self._order.place, rollouts))

    def _note_complete(self, member: _Member, places: set[int]) -> None:
        member.places -= places
        self.complete |= places

    def _welcome(self, member: _Member, capacity: int) -> None:
        """Its last life may have completed rollouts without saying so. Now that it is fenced, the ledger knows."""
        shard = member.orders.shard
        member.capacity, member.ready = capacity, True
        member.places = self._places(self.run.live(shard)) - self.complete
        self._note_complete(member, self._places(self.run.completed(shard)))
        if self.last_checkpoint is None:
            self._send(member, sorted(member.places))

    def _send(self, member: _Member, places: list[int]) -> None:
        numbers = {place: self._order.at(place)[0] for place in places}
        tasks = {number: self._task(number) for number in set(numbers.values())}
        work = {self._order.rollout(place): replace(tasks[number], place=place) for place, number in numbers.items()}
        self.pool.send(member.orders.shard, work)

    def _task(self, number: int) -> Task:
        prompt = self._prompts[number]
        try:
            return Task(0, self._prompts.encode(prompt), prompt.settings)
        except UsageError as error:
            if "prompt_tokens" in error.details and self.job.skip_too_long:
                return Task(0, [], skipped=error.message)
            advice = " Give --skip-too-long" * ("prompt_tokens" in error.details)
            raise UsageError(f"{self.job.prompts}, {prompt.place}: {error}{advice}") from None

    def _bury(self, member: _Member, how: str) -> None:
        shard = member.orders.shard
        member.ready = member.has_advanced = False
        if self.last_checkpoint and shard in self.last_checkpoint.status().contributed:
            return
        if member.deaths == MOST_RESTARTS:
            raise LedgerError(
                f"{shard} {how}, after {MOST_RESTARTS} restarts that saved no work. The same command continues the job"
            )
        self._note(f"{shard} {how}; starting it again")
        member.start_at = time.monotonic() + _FIRST_PAUSE_SECONDS * (2**member.deaths - 1)
        member.deaths += 1
        self.restarts += 1

    def note_saved(self) -> None:
        for member in self._members.values():
            if member.has_advanced:
                member.deaths = 0

    def admit(self, places: range) -> int:
        """Gives the first of these to the shards that have most room, and says how many."""
        members = list(self._members.values())
        # Until all have loaded their models, or the first would take the whole of a small job.
        if self.last_checkpoint or not all(member.capacity for member in members):
            return 0
        given: dict[str, list[int]] = {}
        count = 0
        for place in places:
            if place in self._restored:  # each shard's are admitted apart, so a kill can leave gaps between them
                self._restored.remove(place)
                count += 1
                continue
            if (member := max(members, key=lambda member: member.room)).room <= 0:
                break
            member.places.add(place)
            given.setdefault(member.orders.shard, []).append(place)
        for shard, new in given.items():
            self.run.admit(map(self._order.rollout, new), shard)
            self._send(self._members[shard], new)
        return count + sum(map(len, given.values()))
