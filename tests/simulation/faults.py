"""What goes wrong, and when. Each seed has a mix of its own, since a fault that is always on can hide another."""

from collections import Counter

from greenlet import getcurrent

# The chance of each fault at each occasion for it, before the seed scales it or switches it off.
_CHANCES = {
    "trainer crash": 0.002,
    "worker crash": 0.002,
    "collector crash": 0.004,
    "trainer zombie": 0.0005,
    "worker zombie": 0.001,
    "trainer stall": 0.001,
    "worker stall": 0.001,
    "collector stall": 0.004,
    "power cut": 0.0001,
    "crash before commit": 0.08,
    "slow operation": 0.02,
    "database outage": 0.0005,
    "partition": 0.02,
    "lost request": 0.01,
    "lost answer": 0.03,
    "late request": 0.01,
    "repeated request": 0.03,
    "store outage": 0.001,
    "failed store operation": 0.01,
    "unconfirmed write": 0.03,
    "torn write": 0.03,
    "late write": 0.03,
    "failed delete": 0.1,
    "unconfirmed delete": 0.05,
    "late delete": 0.05,
    "rollback": 0.3,
    "restore from scratch": 0.12,
    "restore with other shards": 0.3,
    "changed fingerprint": 0.15,
    "another reward": 0.2,
    "another update rule": 0.2,
    "other first weights": 0.06,
    "another order": 0.2,
    "weights that did not load": 0.1,
    "other rounding": 0.5,
    "flaky judge": 0.2,
    "failed save": 0.3,
    "restarted straggler": 0.3,
    "departure from the redo": 0.7,
    "checkpoint in a redo": 0.15,
    "crash after a batch": 0.25,
    "reshard": 0.01,
    "supersede": 0.02,
    "abort": 0.1,
    "preemption": 0.05,
    "engine error": 0.01,
    "hold": 0.05,
    "hold ahead of a condemn": 0.02,
    "stray file": 0.03,
}
KINDS = tuple(_CHANCES)
# What a job asks for, and what costs it durable tokens by design.
COSTLY = (
    *("rollback", "restore from scratch", "supersede", "departure from the redo", "changed fingerprint"),
    *("another reward", "another update rule", "other first weights", "another order", "flaky judge"),
)
ROLES = ("trainer", "worker", "collector")

_OUTSIDE_IO = 0.1  # most steps only poll, and the moments around I/O are the ones that matter


class Faults:
    def __init__(self, scheduler, *, stormy=True, crash_at=None, without=(), always=()):
        self._scheduler, self._random, self._crash_at = scheduler, scheduler.random, crash_at
        scales = (0, 0, 0.3, 1, 1, 3) if stormy else (0,)
        self._chances = {kind: chance * self._random.choice(scales) for kind, chance in _CHANCES.items()}
        self._chances.update({kind: _CHANCES[kind] for kind in always if stormy} | dict.fromkeys(without, 0))
        self._of_role = {role: [f"{role} crash", f"{role} zombie", f"{role} stall", "power cut"] for role in ROLES}
        self._weights = {role: [self._chances.get(kind, 0) for kind in self._of_role[role]] for role in ROLES}
        self._hazards = {role: sum(weights) for role, weights in self._weights.items()}
        self._away_until = {}
        self.struck = Counter()

    def stop(self):
        self._chances, self._hazards = dict.fromkeys(self._chances, 0), {}

    def strikes(self, kind):
        chance = self._chances[kind]
        if not chance or self._random.random() >= chance:
            return False
        self._count(kind)
        return True

    def _count(self, kind, process=None):
        self.struck[kind] += 1
        self._scheduler.note(f"FAULT {kind}", process)

    def a_while(self):
        """From a blink to longer than a checkpoint or a restart takes."""
        return 0.02 * 300 ** self._random.random()

    def travel(self):
        """One leg of a round trip, during which anything else may happen."""
        slow = self.strikes("slow operation")
        getcurrent().wait(self._random.uniform(0.02, 0.5) if slow else self._random.random() * 0.006, in_io=True)

    def is_away(self, outage):
        """For everyone, or in a partition for this process alone."""
        own, now = (outage, getcurrent().process), self._scheduler.now
        if self.strikes(outage):
            self._away_until[outage] = now + self.a_while()
        if own[1].role in ("trainer", "worker") and self.strikes("partition"):
            self._away_until[self._random.choice([own, outage])] = now + self._random.uniform(1, 4)
        return now < max(self._away_until.get(outage, 0), self._away_until.get(own, 0))

    def later(self, action):
        """It happens even if the process that caused it has died by then."""
        delay = self.a_while()

        def arrive():
            getcurrent().wait(delay)
            action()

        self._scheduler.start("straggler", arrive)

    def before_step(self, thread):
        process = thread.process
        if self._scheduler.steps == self._crash_at and process.role in ROLES:
            self._crash_at = None
            self._befall(process, f"{process.role} crash")
        hazard = self._hazards.get(process.role)
        if hazard and self._random.random() < (hazard if thread.in_io else hazard * _OUTSIDE_IO):
            self._befall(process, *self._random.choices(self._of_role[process.role], self._weights[process.role]))

    def _befall(self, process, kind):
        self._count(kind, process)
        if kind == "power cut":
            for each in [each for each in self._scheduler.processes if each.role in ROLES]:
                each.kill()
        elif kind.endswith("crash"):
            process.kill()
        else:
            process.frozen_until = self._scheduler.now + self.a_while()
            process.disowned |= kind.endswith("zombie")
