"""The database as one whole `RunState` in memory, behind round trips that fail."""

from itertools import islice

from prefix_ledger.core import errors
from prefix_ledger.core.rules.decisions import submit
from prefix_ledger.core.state import RunState
from prefix_ledger.core.validation import validate
from prefix_ledger.postgres.write.flush import Flush
from prefix_ledger.runtime.retry import Retry, retrying
from tests.simulation.parts.primitives import Lock, sleep
from tests.support.commands import single_commands

RUN = "job"


class Log:
    """What the database holds of the one run."""

    def __init__(self):
        self.state, self.by_id = RunState(), {}
        self.events, self.times = [], []
        self.store_marked = False

    def append(self, command, now):
        answer, event = submit(self.state, command, self.by_id)
        if event is not None:
            self.events.append(event)
            self.times.append(now)
        return answer

    def event(self, position):
        return self.events[position - 1]

    def payloads_held_by(self, checkpoint):
        keys = self.state.keys.values()
        return {key.key for key in keys if key.rollout and checkpoint in self.state.checkpoints_holding(key)}


class SimulatedDatabase:
    def __init__(self, world, url, retry=None, *, writes=False):
        self.world, self.log, self.url, self.retry = world, world.log, url, retry or Retry()

    def close(self):
        pass

    def now(self):
        return self.world.scheduler.now

    def ask(self, action):
        """A round trip, with the real retries. The action takes no time, so it sees one moment."""
        faults = self.world.faults

        def attempt():
            faults.travel()
            if faults.is_away("database outage") or faults.strikes("lost request"):
                raise errors.DatabaseUnreachable("the request was lost")
            result = action()
            faults.travel()
            if faults.strikes("lost answer"):
                raise errors.DatabaseUnreachable("the answer was lost")
            return result

        return retrying(self.retry, attempt)


class SimulatedJournal:
    """Harsher than the real one, which never delivers a batch twice or behind a later one."""

    def __init__(self, database, patience=10.0):
        self.patience = patience
        self._database, self._world, self._turn = database, database.world, Lock()

    def close(self):
        pass

    def apply(self, commands):
        answers = iter(self._apply(single_commands(commands)))
        return [
            {"ok": True, "decided": dict(enumerate(islice(answers, len(each))))}
            if isinstance(each, Flush)
            else next(answers)
            for each in commands
        ]

    def _apply(self, commands):
        batch, faults = [self._validated(command) for command in commands], self._world.faults

        def deliver():
            if faults.strikes("late request"):
                faults.later(lambda: self._commit(batch))
                raise errors.DatabaseUnreachable("the request timed out")
            if faults.strikes("repeated request"):
                self._commit(batch)
                faults.later(lambda: self._commit(batch))
            return self._commit(batch)

        # Left to chance, a hold would hardly ever fall between a collector's search and its command.
        if batch[0]["op"] == "condemn" and faults.strikes("hold ahead of a condemn"):
            self._world.start_a_hold()
            sleep(0.05)
        with self._turn:
            return self._database.ask(deliver)

    def _validated(self, command):
        try:
            return validate(command)
        except errors.Invalid as invalid:
            self._world.judge.invalid(invalid)

    def _commit(self, batch):
        world, answers = self._world, []
        for command in batch:
            position = world.log.state.position
            answers.append(world.log.append(command, world.scheduler.now))
            world.scheduler.note(f"{command} -> {answers[-1]}")
            world.judge.answered(command, answers[-1], first_time=world.log.state.position > position)
            if command["op"] == "commit" and answers[-1]["ok"] and world.log.state.position > position:
                world.judge.committed(command["checkpoint"], world.log.payloads_held_by(command["checkpoint"]))
        return answers
