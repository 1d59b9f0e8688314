"""Running a job and killing it in mid-call. A kill comes after a random number of tokens, and waits for no flush."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Mapping

from prefix_ledger import Retry
from prefix_ledger.jobs.drill.processes import Command
from prefix_ledger.jobs.drill.report import Kill
from prefix_ledger.jobs.drill.views import DrillViews, RunProgress
from prefix_ledger.jobs.generate.meter import Meter

POLL_SECONDS = 0.1
_PAUSE_SECONDS = 3.0  # long enough for a flush
STALL_SECONDS = 600.0  # with no token generated; it has to cover loading a large model


class DrillFailed(Exception):
    """The drill cannot go on. It ends up in the report, and never reaches a caller."""


class CollectorProcess:
    """`gc --watch`, which must be alive throughout."""

    def __init__(self, command: Command, views: DrillViews) -> None:
        self.command, self._views = command, views

    def require_alive(self) -> None:
        if self.command.status is not None:
            raise DrillFailed(f"the collector {self.command.ending}")

    def await_pass(self) -> None:
        """Returns after a whole pass that began after this call: the second to end."""
        deadline = time.monotonic() + Retry().timeout * 2
        seen = {self._views.last_collection()}
        while len(seen) < 3:
            self.require_alive()
            if time.monotonic() > deadline:
                raise DrillFailed(f"the collector makes no pass over the run: {self.command.last_words}")
            time.sleep(POLL_SECONDS)
            seen.add(self._views.last_collection())


class Victim:
    """The job that is killed. `lengths` has each rollout's tokens in the unbroken run."""

    def __init__(
        self,
        start: Callable[[], Command],
        views: DrillViews,
        meter: Meter,
        collector: CollectorProcess,
        lengths: Mapping[str, int],
        stall_seconds: float,
    ) -> None:
        self._start, self._views, self._meter, self._collector, self._lengths = start, views, meter, collector, lengths
        self._stall_seconds = stall_seconds
        self._job: Command | None = None
        self._killed_at = (0, 0)  # the launch and its joins, both of which only a recovery moves on
        self._last_token = (0, time.monotonic())
        self.positions: list[int] = []  # of the log, just before each kill
        self.kills: list[Kill] = []

    def kill_in_turn(self, whole_job: list[bool], chance: random.Random, note: Callable[[str], None]) -> bool:
        """False if the job finished first."""
        share = max(sum(self._lengths.values()) // (len(whole_job) + 1), 1)
        for whole in whole_job:
            if (kill := self._kill_within(share, whole, chance)) is None:
                return False
            whom = "the whole job" if whole else kill.target
            note(f"Killed {whom} in {kill.calls_interrupted:,} calls, with {kill.tokens_saved:,} of their tokens saved")
            # If the collector would delete what a recovery needs, let it.
            self._collector.await_pass()
            if whole:  # a flush or a seal that was on its way may have landed after the kill
                kill.tokens_saved = sum(self._saved().values())
        return True

    def finish(self) -> None:
        self._meter.allow(None)
        while self._is_running():
            time.sleep(POLL_SECONDS)

    def _kill_within(self, share: int, whole: bool, chance: random.Random) -> Kill | None:
        """The engines pause after `share` more tokens, so that no job is too fast. Most kills come before that."""
        meter = self._meter
        earliest = meter.generated + share * chance.uniform(0.6, 0.9)
        meter.allow(meter.generated + share)
        last_moving = time.monotonic()
        while self._is_running():
            now = self._views.progress()
            recovered = (now.launch, now.joins) > self._killed_at and not now.has_offered_calls
            is_due = recovered and meter.generated >= earliest
            if is_due and (kill := self._kill_job(now) if whole else self._kill_shard(now, chance)):
                return kill
            if not meter.at_limit:
                last_moving = time.monotonic()
            elif time.monotonic() - last_moving > _PAUSE_SECONDS:  # the pause fell between calls
                meter.allow(meter.generated + max(share // 8, 1))
            time.sleep(POLL_SECONDS)
        return None

    def _partial(self, prefixes: Mapping[str, int]) -> int:
        return sum(0 < tokens < self._lengths[rollout] for rollout, tokens in prefixes.items())

    def _saved(self) -> dict[str, int]:
        return {rollout: tokens for calls in self._views.running().values() for rollout, tokens in calls.items()}

    def _kill_job(self, now: RunProgress) -> Kill | None:
        if self._job is None or not self._partial(self._saved()):
            return None
        position = self._views.position()
        self._job.kill()
        self._job = None
        saved = self._saved()  # what counts is how the job died, and it may have moved on since it was looked at
        self._killed_at = (now.launch + 1, 0)
        return self._record(position, Kill("job", len(saved), sum(saved.values())), saved)

    def _kill_shard(self, now: RunProgress, chance: random.Random) -> Kill | None:
        shards = sorted(shard for shard, prefixes in self._views.running().items() if self._partial(prefixes))
        if self._job is None or not shards:
            return None
        (shard, pid), position = chance.choice(shards), self._views.position()
        if not self._job.kill_member(pid):
            return None
        saved = self._views.running().get((shard, pid), {})
        self._killed_at = (now.launch, now.joins)
        return self._record(position, Kill(shard, len(saved), sum(saved.values())), saved)

    def _record(self, position: int, kill: Kill, saved: Mapping[str, int]) -> Kill | None:
        """A kill that fell between calls is reported and checked, but another is made in its place."""
        kill.engines_paused = self._meter.at_limit
        self.positions.append(position)
        self.kills.append(kill)
        return kill if kill.calls_interrupted and self._partial(saved) else None

    def _is_running(self) -> bool:
        """Starts the job where it is not running and not finished."""
        self._collector.require_alive()
        if self._job is None:
            self._job = self._start()
        self._job.relay_waiting()
        if self._meter.generated != self._last_token[0]:
            self._last_token = (self._meter.generated, time.monotonic())
        quiet = time.monotonic() - self._last_token[1]
        if self._job.status == 0:
            return False
        if self._job.found_unreachable and quiet < Retry().timeout:  # as a scheduler would, while the store is away
            self._job.kill()
            self._job = None
        elif self._job.status is not None:
            raise DrillFailed(f"the {'resumed ' if self.kills else ''}job {self._job.ending}")
        elif quiet > self._stall_seconds:
            raise DrillFailed(f"the job has generated nothing for {self._stall_seconds:g} s: {self._job.last_words}")
        return True
