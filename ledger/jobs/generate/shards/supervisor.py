"""Keeping a launch's shards alive and supplied with work."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from prefix_ledger import Checkpoint, LedgerError, Run
from prefix_ledger.jobs.generate.settings import Job
from prefix_ledger.jobs.generate.shards.pool import Advanced, Ended, Failed, Orders, Ready, ShardPool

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

    def __init__(
        self,
        job: Job,
        run: Run,
        pool: ShardPool,
        model_identity: str,
        encode: Callable[[int], list[int]],
        note: Callable[[str], None],
    ) -> None:
        self._job, self._run, self._pool, self._encode, self._note = job, run, pool, encode, note
        self._members = {name: _Member(Orders(job, run.name, run.launch, name, model_identity)) for name in run.shards}
        self.complete = set(map(job.place, run.completed()))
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
                self._pool.start(member.orders)
        for shard, news in self._pool.news(timeout):
            member = self._members[shard]
            match news:
                case Ready(capacity):
                    self._welcome(member, capacity)
                case Advanced(tokens, completed):
                    self.tokens += tokens
                    member.has_advanced = True
                    self._note_complete(member, set(map(self._job.place, completed)))
                case Failed(error, draining):
                    if not draining:
                        raise self.failure or error
                    self.failure = self.failure or error
                case Ended(how):
                    self._bury(member, how)

    def _note_complete(self, member: _Member, places: set[int]) -> None:
        member.places -= places
        self.complete |= places

    def _welcome(self, member: _Member, capacity: int) -> None:
        """Its last life may have completed rollouts without saying so. Now that it is fenced, the ledger knows."""
        shard = member.orders.shard
        member.capacity, member.ready = capacity, True
        member.places = set(map(self._job.place, self._run.live(shard)))
        self._note_complete(member, set(map(self._job.place, self._run.completed(shard))))
        if self.last_checkpoint is None:
            self._send(member, sorted(member.places))

    def _send(self, member: _Member, places: list[int]) -> None:
        job = self._job
        prompts = {prompt: self._encode(prompt) for prompt in {place // job.samples for place in places}}
        self._pool.send(member.orders.shard, {job.rollout(place): prompts[place // job.samples] for place in places})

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
        for place in places:
            if (member := max(members, key=lambda member: member.room)).room <= 0:
                break
            member.places.add(place)
            given.setdefault(member.orders.shard, []).append(place)
        for shard, new in given.items():
            self._run.admit(map(self._job.rollout, new), shard)
            self._send(self._members[shard], new)
        return sum(map(len, given.values()))
