"""An asynchronous trainer on the shared job. It learns from whichever rollouts end first, and drops the stale ones."""

from contextlib import contextmanager, suppress
from functools import partial
from itertools import cycle, islice
from queue import Empty

from greenlet import getcurrent

from prefix_ledger import Ledger, RemoteReward, errors, join_job, open_job
from tests.simulation.job import model
from tests.simulation.job.recipe import rounding
from tests.simulation.job.trainer import release_checkpoints
from tests.simulation.parts.primitives import SimpleQueue, run_soon, sleep
from tests.simulation.parts.transport import RUN
from tests.simulation.scheduler import fail

_STOPS_A_JOB = (errors.Fenced, errors.Unreachable, errors.MissingFragments)


@contextmanager
def _once_open(world):
    try:
        yield
    except (errors.Unreachable, errors.MissingFragments) as error:
        if world.plan.carries_on:
            fail("outage stops the job", str(error))
        raise


class _WorkerDied(Exception):
    """The whole job then starts again, as under a cluster's scheduler."""


class TimedTrainer:
    def __init__(self, world):
        self._world, self._plan, self._disk = world, world.plan, world.saved_weights
        self._random, self._faults, self._judge = world.random, world.faults, world.judge
        if world.log.state.launch:
            world.recipe = world.recipe.changed(world)
        self._recipe, self._rounding = world.recipe, rounding(world)
        self._label = next(reversed(self._disk), "start")
        self._weights, self._dropped = self._disk.get(self._label, (self._recipe.first_weights, ()))
        self._names = [name for group in self._plan.groups for name in group]
        self._size = len(self._plan.groups[0])
        self._results, self._inboxes, self._processes = SimpleQueue(), [], []
        self._under_way, self._arrived = {}, {}

    def main(self):
        ledger, run = Ledger.connect("simulated"), None
        with suppress(*_STOPS_A_JOB, _WorkerDied):
            with suppress(errors.UnknownRun):
                run = ledger.attach(RUN)
            if run is None or not run.is_finished():
                with self._open() as self._job, _once_open(self._world):
                    self._train()
            else:
                release_checkpoints(run)

    def _open(self):
        return open_job(
            RUN,
            label=self._label,
            weight_version=self._weights.version,
            weights=(lambda: self._weights.numbers()) if self._plan.gives_weights else None,
            fingerprint=self._recipe.fingerprint,
            url="simulated",
            store="/simulated",
            keep=self._plan.keep,
            flush_seconds=self._random.choice([0.05, 0.2, 1]),
            collect=False,
            required=not self._plan.carries_on,
            shard=None,
            workers=[f"w{number}" for number in range(self._random.randint(1, self._plan.shards))],
            timed_batches=True,
        )

    def _train(self):
        for shard in self._job.run.shards:
            worker = TimedWorker(self._world, self._job.invitation, shard, self._recipe, self._weights, self._results)
            self._inboxes.append(worker.inbox)
            self._processes.append(self._world.scheduler.start("worker", worker.main, getcurrent().process))
        self._turns = cycle(self._inboxes)
        while self._refill():
            outcome, names = self._job.next_batch() or self._whichever_end_first()
            if outcome == "trained":
                self._learn(names)
            else:
                self._job.retire(names, "dropped")
                self._dropped += tuple(names)
            for name in names:
                del self._under_way[name]
                self._arrived.pop(name, None)
            if self._faults.strikes("crash after a batch"):
                self._die()
            if self._random.random() < self._plan.checkpoint_chance:
                self._save()
        self._save()
        self._judge.finishing(self._weights, [name for name in self._names if name not in self._dropped])
        self._job.finish()

    def _refill(self):
        settled = {*self._weights.trained, *self._dropped, *self._under_way}
        room = self._size * self._plan.groups_in_flight - len(self._under_way)
        for name in islice((name for name in self._names if name not in settled), room):
            self._under_way[name] = None
            next(self._turns).put(name)
        return bool(self._under_way)

    def _receive(self):
        with suppress(Empty):
            name, sample = self._results.get(0.5)
            if name in self._under_way:
                self._arrived[name] = sample
        if not all(process.alive for process in self._processes):
            raise _WorkerDied

    def _whichever_end_first(self):
        while len(self._arrived) < min(self._size, len(self._under_way)):
            self._receive()
        limit = self._weights.version - self._plan.drops_after
        stale = [name for name, (calls, _) in self._arrived.items() if calls[0].versions[0] < limit]
        return ("dropped", stale) if stale else ("trained", list(self._arrived)[: self._size])

    def _learn(self, names):
        while not self._arrived.keys() >= set(names):
            self._receive()
        samples = [self._arrived[name] for name in names]
        for name, (calls, verdict) in zip(names, samples, strict=True):
            self._judge.learning_calls(name, calls, self._weights, are_versioned=True)
            self._judge.rewarded(name, verdict, self._recipe)
        logprobs, verdicts = [call.logprobs for calls, _ in samples for call in calls], [each for _, each in samples]
        self._weights = self._weights.learning_from(names, logprobs, verdicts, self._recipe.update, self._rounding)
        self._job.retire(names)
        self._judge.stepped(self._weights)
        self._judge.seen["unprotected step"] += not self._job.protected
        for inbox in self._inboxes:
            inbox.put(self._weights)

    def _save(self):
        label = f"{self._random.getrandbits(48):x}"
        with self._job.checkpoint(self._weights.version, label=label):
            self._disk[label] = self._weights, self._dropped
            if self._faults.strikes("crash before commit"):
                self._die()

    def _die(self):
        getcurrent().process.kill()
        sleep(0)


class TimedWorker:
    """Each rollout has a thread, and new weights arrive in mid-call, a while after the trainer has them."""

    def __init__(self, world, invitation, shard, recipe, weights, results):
        self._world, self._invitation, self._shard, self._recipe = world, invitation, shard, recipe
        self._weights, self._results, self.inbox = weights, results, SimpleQueue()

    def main(self, trainer):
        with suppress(*_STOPS_A_JOB), join_job(self._invitation, self._shard) as self._worker:
            self._worker.weight_version = lambda: self._weights.version
            while trainer.alive:
                self._worker.raise_failure()
                with suppress(Empty):
                    if isinstance(message := self.inbox.get(0.5), str):
                        run_soon(partial(self._roll_out, message))
                    else:
                        sleep(self._world.random.random() * self._world.plan.token_seconds)
                        self._weights = message

    def _roll_out(self, name):
        try:
            with _once_open(self._world):
                self._results.put((name, self._worker.play(name, self._agent)))
        except (*_STOPS_A_JOB, errors.RolloutRetired):
            pass
        except errors.PayloadError as error:
            self._world.judge.unreadable(error, self._invitation.launch)
        except errors.UsageError as error:
            assert "closed" in error.message, error

    def _agent(self, episode):
        context, results = [], []
        for turn in model.turns(episode.name):
            prompt = context + turn.observation
            call = episode.call(prompt, model.SAMPLING, max_tokens=turn.max_tokens)
            if not call.done:
                self._generate(episode.rollout, call, prompt)
            if not turn.aside:
                context = prompt + call.result.ids
                results.append(call.result)
        judge = RemoteReward(self._verdict, lambda: str(self._recipe.reward), calls_in_a_batch=300)
        return results, episode.reward(judge)

    def _verdict(self):
        self._world.faults.travel()
        return self._recipe.reward

    def _generate(self, rollout, call, prompt):
        random, tokens = self._world.random, model.continuation(prompt + call.ids, call.remaining)
        while piece := list(islice(tokens, random.randint(2, 6))):
            sleep(random.random() * self._world.plan.token_seconds)
            logprobs = [model.logprob(state, self._weights.fingerprints[-1]) for _, state in piece]
            call.append([token for token, _ in piece], logprobs, weight_version=self._weights.version)
            self._world.judge.appended(self._invitation.launch, rollout, call, call.tokens - len(piece))
        call.seal(model.finish_reason(call.ids))
