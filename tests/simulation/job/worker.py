"""A shard's process, written as a user would: a thread for each multi-turn rollout, on the public client."""

import json
from contextlib import suppress
from itertools import islice

from prefix_ledger import Ledger, Retry, errors
from tests.simulation.job import model
from tests.simulation.job.recipe import verdict
from tests.simulation.parts.primitives import Thread, sleep
from tests.simulation.parts.transport import RUN

_ATTEMPT_IS_OVER = (errors.StaleAttempt, errors.RolloutRetired, errors.RolloutComplete, errors.Fenced)
_WORTH_REPEATING = (errors.Unreachable, errors.CheckpointDue, errors.WeightsRegressed)
_ANSWERED_FOR = (errors.CheckpointUnavailable, errors.DuplicateFragment)


class Worker:
    def __init__(self, world, trainer, name):
        self._world, self._trainer, self._name = world, trainer, name
        self._random, self._judge = world.random, world.judge
        self._weights = trainer.weights
        self._progress = {}  # the state that it saves: each rollout's next turn and context
        self._running = {}
        self._shard = None

    def main(self):
        choose = self._random.choice
        retry = Retry(timeout=choose([0, 0, 0.3, 30]))
        ledger = Ledger.connect("simulated", retry=retry, poll_seconds=choose([0.05, 0.2, 0.5]))
        pace = {"flush_seconds": choose([0.05, 0.2, 1, 10]), "flush_tokens": choose([3, 8, 4096])}
        try:
            self._shard = ledger.join(RUN, self._name, launch=self._trainer.run.launch, **pace)
        except (errors.Fenced, errors.Unreachable, errors.UnknownShard, errors.PayloadError):
            return
        self._take_states()
        with ledger, suppress(errors.Fenced):
            self._serve(watching=choose([True, False]))

    def _take_states(self):
        shard = self._shard
        saved = {**shard.inherited, self._name: shard.state}
        states = {name: json.loads(state) for name, state in saved.items() if state is not None}
        self._judge.joined(shard, states)
        if self._random.random() < 0.5:  # the other kind of agent replays its earlier turns
            for state in states.values():
                self._progress.update(state["progress"])

    def _state(self):
        return json.dumps({"shard": self._name, "progress": self._progress}).encode()

    def _serve(self, watching):
        shard, longest_pause = self._shard, self._random.choice([0.2, 0.2, 0.8])
        if watching:
            shard.watch(self._state)
        while not shard.draining:
            with suppress(errors.Unreachable, errors.CheckpointDue, *_ANSWERED_FOR):
                for rollout in shard.rollouts(only_new=True):
                    Thread(self._see_through, [rollout]).start()
                if not watching and (number := shard.checkpoint_due):
                    self._contribute(number)
                elif self._random.random() < 0.05:
                    self._flush()
            sleep(self._random.uniform(0.05, longest_pause))
        with suppress(errors.Unreachable):
            shard.drain(timeout=1, state=self._state)

    def _generated(self):
        return {(rollout.name, rollout.attempt, call.name): call.tokens for rollout, call in self._running.items()}

    def _contribute(self, number):
        tokens, writer = self._generated(), (self._shard.launch, self._name, self._shard.incarnation)

        def state():
            self._judge.saving_state.add(writer)
            return self._state()

        try:
            contribution = self._shard.contribute(number, state=state)
        finally:
            self._judge.saving_state.discard(writer)
        if not contribution.fell_back:
            saved = self._judge.oracle.checkpoints[number]
            self._judge.promised(
                {name: each for name, each in saved.rollouts.items() if name not in saved.too_new}, tokens
            )

    def _flush(self):
        tokens = self._generated()
        try:
            self._shard.flush()
        except errors.LedgerError as error:
            if type(error) is not errors.LedgerError:  # the plain one says that some cuts were refused
                raise
        else:
            if self._judge.is_current(self._shard.launch):
                self._judge.promised(self._judge.oracle.rollouts, tokens)

    def _see_through(self, rollout):
        plan = self._world.plan
        while plan.lockstep and not any(
            rollout.name in group for group in plan.groups[: self._trainer.weights.version + 1]
        ):
            if self._shard_is_closed():
                return None
            sleep(0.1)  # it came forward from a step that the trainer has yet to reach again
        while True:
            skipping = rollout.name in self._progress
            try:
                return self._play(rollout)
            except _ATTEMPT_IS_OVER:
                return None
            except _WORTH_REPEATING:
                sleep(0.1)
            except errors.PayloadError as error:
                return self._judge.unreadable(error, self._shard.launch, rollout)
            except (errors.CallsUnsealed, errors.UsageError):
                if self._shard_is_closed():
                    return None
                if not skipping:
                    raise
                self._progress.pop(rollout.name, None)  # the ledger no longer has what the state took as done
            finally:
                self._running.pop(rollout, None)

    def _shard_is_closed(self):
        try:
            self._shard.checkpoint_due  # noqa: B018
        except errors.LedgerError:
            return True
        return False

    def _play(self, rollout):
        turns = model.turns(rollout.name)
        first, context, reward = self._progress.get(rollout.name, (0, [], None))
        for number, turn in islice(enumerate(turns, 1), first, None):
            prompt = context + turn.observation
            ids = self._generate(rollout, turn, prompt).ids
            if not turn.aside:
                context, reward = prompt + ids, sum(ids)
            self._progress[rollout.name] = number, context, reward
            if self._world.plan.redo and not turn.aside:
                self._judge.tool_answered(rollout.name, turn.name, rollout.once(turn.name, self._tool))
            else:
                self._tool()
        recipe = self._trainer.recipe
        if self._world.plan.redo:
            verdict(self._world, recipe, rollout)
        rollout.complete({"reward": [reward, recipe.reward]}, calls=[turn.name for turn in turns if not turn.aside])
        self._progress.pop(rollout.name, None)

    def _tool(self):
        sleep(self._random.random() * 0.1)
        return self._random.getrandbits(32)

    def _generate(self, rollout, turn, prompt):
        while True:
            self._weights = self._trainer.weights
            version = self._weights.version
            terms = {"max_tokens": turn.max_tokens, "max_staleness": self._world.plan.max_staleness}
            call = rollout.call(turn.name, prompt, model.SAMPLING, weight_version=version, **terms)
            if call.done:
                return call.result
            self._judge.generating(self._shard.launch, rollout, call, version)
            ended = self._stream(call, prompt)
            self._running.pop(rollout, None)
            if ended:
                return call.seal(model.finish_reason(call.ids))

    def _stream(self, call, prompt):
        """False if the engine failed."""
        tokens = model.continuation(prompt + call.ids, call.remaining)
        while piece := list(islice(tokens, self._random.randint(1, 3))):
            sleep(self._random.random() * self._world.plan.token_seconds)
            if self._world.faults.strikes("engine error"):
                return False
            if self._random.random() < 0.5:  # new weights take a moment to arrive
                self._weights = self._trainer.weights
            logprobs = [model.logprob(state, self._weights.fingerprints[-1]) for _, state in piece]
            call.append([token for token, _ in piece], logprobs, weight_version=self._weights.version)
            self._running[call.rollout] = call
            self._judge.appended(self._shard.launch, call.rollout, call, call.tokens - len(piece))
        return True
