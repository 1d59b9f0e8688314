"""One simulation: a seed's job, the processes around it, a storm of faults, and the calm in which it must finish."""

import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from prefix_ledger import Ledger, Retry, errors
from prefix_ledger.core.key_sets import keys_in
from prefix_ledger.gc import Collector
from prefix_ledger.stores.run_folder import HIGH_WATER, MARK, PACK_BYTES
from tests.simulation.faults import Faults
from tests.simulation.judge import Judge
from tests.simulation.parts.primitives import Event, now, sleep
from tests.simulation.parts.transport import RUN, Log
from tests.simulation.scheduler import Scheduler, Violation, fail
from tests.simulation.swaps import swapped
from tests.simulation.trainer import Trainer

_SECONDS_TO_FINISH = 120
_SECONDS_TO_EMPTY = 600  # a collector that stalled during a listing waits twenty times as long for its next


@dataclass(frozen=True)
class Plan:
    """The defaults are the smallest job that still has a checkpoint in mid-generation."""

    groups: tuple[tuple[str, ...], ...] = (("g0.0",), ("g1.0",))
    groups_in_flight: int = 2
    shards: int = 1
    keep: int | None = 1
    checkpoint_chance: float = 1.0
    restores_by_label: bool = True
    max_staleness: int | None = None
    token_seconds: float = 0.1
    pack_bytes: int = PACK_BYTES
    page: int = 8192  # of the collector
    storm_seconds: float = 0

    @classmethod
    def drawn(cls, draw):
        size, prefix = draw.randint(1, 3), f"p{draw.getrandbits(24):x}"
        return cls(
            groups=tuple(tuple(f"{prefix}.g{g}.{n}" for n in range(size)) for g in range(draw.randint(4, 14))),
            groups_in_flight=draw.randint(2, 5),
            shards=draw.randint(1, 3),
            keep=draw.choice([1, 2, 2, 3, None]),
            checkpoint_chance=draw.choice([0.1, 0.3, 0.8]),
            restores_by_label=draw.choice([True, False]),
            max_staleness=draw.choice([None, None, 1]),
            token_seconds=draw.choice([0.05, 0.2, 0.4]),
            pack_bytes=draw.choice([200, PACK_BYTES, PACK_BYTES]),
            page=draw.choice([3, 16, 8192]),
            storm_seconds=draw.uniform(5, 30),
        )


class Outcome(NamedTuple):
    seed: int
    crash_at: int | None
    steps: int
    digest: str  # of every command, answer, write, delete and fault, each with its step and time
    faults: Counter
    seen: Counter
    events: list
    violation: Violation | None

    def failure(self):
        crash = "" if self.crash_at is None else f" --crash-at {self.crash_at}"
        return (
            f"seed {self.seed} failed at step {self.steps}, with digest {self.digest}\n{self.violation}\n"
            f"replay: python -m tests.simulation --trace --seed {self.seed}{crash}"
        )


class World:
    def __init__(self, seed, small, crash_at, trace):
        self.random = random.Random(seed)
        self.plan = Plan() if small else Plan.drawn(self.random)
        self.scheduler = Scheduler(self.random, trace)
        self.faults = Faults(self.scheduler, stormy=not small, crash_at=crash_at)
        self.log, self.objects, self.saved_weights = Log(), {}, {}
        self.judge = Judge(self.objects)
        self._kept = {}

    def supervise(self):
        calm = now() + self.plan.storm_seconds
        while now() < calm and not self._job_is_over():
            if self.log.state.launch and self.faults.strikes("hold"):
                self.start_a_hold()
            if self.log.store_marked and self.faults.strikes("stray file"):
                self.objects[f"strays/{self.random.getrandbits(32):x}"] = b"from a writer in another language"
            self._tend()
        self._await(self._job_is_over, "job never finishes", _SECONDS_TO_FINISH, self._unfinished)
        self._await(lambda: not self._leftovers(), "store never empties", _SECONDS_TO_EMPTY, self._leftovers)

    def _await(self, reached, check, seconds, evidence):
        self.faults.stop()
        deadline = now() + seconds
        while not reached():
            if now() > deadline:
                fail(check, f"{seconds} s after the last fault there is still {evidence()}")
            self._tend()

    def _tend(self):
        oracle = self.judge.oracle
        if not oracle.finished or oracle.numbers("committed"):
            self._keep("trainer", "trainer", lambda: Trainer(self).main())
        for slot in ("first collector", "second collector"):
            self._keep(slot, "collector", self._collect)
        sleep(0.4)

    def _keep(self, slot, role, main):
        process = self._kept.get(slot)
        if process is None or not process.alive or process.disowned:
            self._kept[slot] = self.scheduler.start(role, main)

    def _others(self):
        return [each.name for each in self.scheduler.processes if each.role not in ("collector", "supervisor")]

    def _job_is_over(self):
        """Every zombie must have noticed, and exited."""
        oracle = self.judge.oracle
        return oracle.finished and not oracle.numbers("committed") and not self._others()

    def _unfinished(self):
        return [*self.judge.oracle.rollouts, *self._others()]

    def _leftovers(self):
        state = self.log.state
        undeleted = keys_in(state.undeleted)
        stored = [name for name in self.objects if not name.startswith((MARK, HIGH_WATER))]
        return [*stored, *state.keys, *undeleted]

    def _collect(self):
        choose = self.random.choice
        interval, min_age, run = choose([0.2, 0.7, 2]), choose([0, 0, 0, 1]), choose([RUN, None])
        with Collector("simulated") as collector:
            collector.watch(Event(), interval, run=run, min_age=min_age, on_report=self.judge.collected)

    def start_a_hold(self):
        self.scheduler.start("operator", self._hold)

    def _hold(self):
        ledger, name = Ledger.connect("simulated", retry=Retry(timeout=0)), f"hold-{self.random.getrandbits(32):x}"
        for held in (True, False):
            answers = None
            while not answers:
                with suppress(errors.Unreachable):
                    answers = ledger.apply(
                        [{"op": "hold", "run": RUN, "id": f"{name}-{held}", "name": name, "held": held}]
                    )
                sleep(self.faults.a_while() if answers and held else 0.1)


def simulate(seed, *, small=False, crash_at=None, trace=None):
    """`small` is the smallest job, with no fault but a crash of whichever process is about to take step `crash_at`."""
    world, violation = World(seed, small, crash_at, trace), None
    scheduler = world.scheduler
    with swapped(world):
        try:
            scheduler.run(scheduler.start("supervisor", world.supervise), world.faults.before_step)
        except Violation as found:
            violation = found
    faults, seen = world.faults.struck, +world.judge.seen
    return Outcome(seed, crash_at, scheduler.steps, scheduler.digest(), faults, seen, world.log.events, violation)
