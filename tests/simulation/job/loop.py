"""The README's loop on `open_job`: one process that generates, judges, learns and saves, step by step."""

from contextlib import suppress
from itertools import islice
from random import Random

from greenlet import getcurrent

from prefix_ledger import Ledger, errors, open_job
from tests.simulation.job import model
from tests.simulation.job.recipe import rounding, verdict
from tests.simulation.job.trainer import release_checkpoints
from tests.simulation.parts.primitives import sleep
from tests.simulation.parts.transport import RUN


class Loop:
    """Fenced or cut off, it exits, and the next one loads the newest weights on the disk."""

    def __init__(self, world):
        self._world, self._plan, self._disk = world, world.plan, world.saved_weights
        self._random, self._faults, self._judge = world.random, world.faults, world.judge
        if world.log.state.launch:
            world.recipe = world.recipe.changed(world)
        self._recipe, self._rounding = world.recipe, rounding(world)
        self._weights = next(reversed(self._disk.values()), self._recipe.first_weights)
        self._job = None
        # In another order, the job asks for calls that were generated at a later step.
        self._too_early = () if self._plan.loses_nothing else (errors.WeightsRegressed,)

    def main(self):
        ledger, run = Ledger.connect("simulated"), None
        with suppress(errors.Fenced, errors.Unreachable):
            with suppress(errors.UnknownRun):
                run = ledger.attach(RUN)
            if run is None or not run.is_finished():
                if not self._open():
                    return
                with self._job:
                    try:
                        self._train()
                    except errors.PayloadError as error:
                        self._judge.unreadable(error, self._job.run.launch)
                        return
                run = self._job.run
            release_checkpoints(run)

    def _open(self):
        saved = self._weights
        if self._plan.gives_weights and self._disk and self._faults.strikes("weights that did not load"):
            self._weights = saved._replace(fingerprints=(*saved.fingerprints[:-1], self._random.getrandbits(24)))
        try:
            self._job = open_job(
                RUN,
                weight_version=saved.version,
                weights=(lambda: self._weights.numbers()) if self._plan.gives_weights else None,
                fingerprint=self._recipe.fingerprint,
                url="simulated",
                store="/simulated",
                keep=self._plan.keep,
                flush_seconds=self._random.choice([0.05, 0.2, 1, 10]),
                collect=False,
                required=True,
            )
        except errors.WrongWeights as error:
            self._judge.weights_refused(error, are_whole=self._weights == saved)
            return False
        except errors.CheckpointUnavailable as error:
            self._judge.save_refused(error)
            self._disk.popitem()
            return False
        if self._weights != saved:
            self._judge.opened_with_wrong_weights(self._job.run.restored)
            return False
        return True

    def _train(self):
        groups = list(self._plan.groups)
        if self._recipe.order:
            Random(self._recipe.order).shuffle(groups)
        groups = [group for group in groups if group[0] not in self._weights.trained]
        for group, following in zip(groups, [*groups[1:], ()], strict=False):
            self._step(group, following)
            if self._faults.strikes("crash after a batch"):
                self._die()
            if not following:
                while not self._save():
                    sleep(0.1)
            elif self._wants_to_save():
                self._save()
        self._judge.finishing(self._weights, [name for group in self._plan.groups for name in group])
        if self._world.is_unchanged:
            self._judge.same_weights(self._weights, self._plan.groups, self._plan.head_start)
        self._job.finish()

    def _step(self, group, following):
        job, plan = self._job, self._plan
        batch = job.rollouts(group)
        calls = [self._play(rollout) for rollout in batch]
        verdicts = [verdict(self._world, self._recipe, rollout) for rollout in batch]
        for rollout in job.rollouts(following if plan.head_start else ()):
            with suppress(*self._too_early):
                self._begin(rollout, plan.head_start)
        if plan.stragglers:
            self._drop_a_straggler(job.rollout(f"{group[0]}.late"))
        for name, its_calls, its_verdict in zip(group, calls, verdicts, strict=True):
            self._judge.learning_calls(name, its_calls, self._weights, plan.gives_versions)
            self._judge.rewarded(name, its_verdict, self._recipe)
        logprobs = [call.logprobs for each in calls for call in each]
        self._weights = self._weights.learning_from(group, logprobs, verdicts, self._recipe.update, self._rounding)
        job.retire(batch)

    def _play(self, rollout):
        context, results = [], []
        for turn in model.turns(rollout.name):
            prompt = context + turn.observation
            try:
                call = self._generate(rollout, turn, prompt, turn.max_tokens)
            except self._too_early:
                call = self._generate(rollout, turn, prompt, turn.max_tokens, on_mismatch="restart")
            if not turn.aside:
                context = prompt + call.result.ids
                results.append(call.result)
        return results

    def _begin(self, rollout, tokens):
        turn = model.turns(rollout.name)[0]
        self._generate(rollout, turn, turn.observation, tokens)

    def _drop_a_straggler(self, rollout):
        """How far it comes depends on the clock, and no weights learn from it."""
        if self._job.went_forward and self._faults.strikes("restarted straggler"):
            self._judge.gives_up(rollout.name)
            self._job.run.supersede(rollout, carry=False)
            rollout = self._job.rollout(rollout.name)
        with suppress(*self._too_early):
            self._begin(rollout, self._random.randint(1, 6))
        self._job.retire([rollout], "dropped")

    def _generate(self, rollout, turn, prompt, up_to, **options):
        weights, launch = self._weights, self._job.run.launch
        if self._plan.gives_versions:
            options["weight_version"] = weights.version
        call = rollout.call(turn.name, prompt, model.SAMPLING, max_tokens=turn.max_tokens, **options)
        if call.done or call.tokens >= up_to:
            return call
        tokens = model.continuation(prompt + call.ids, min(call.remaining, up_to - call.tokens))
        while piece := list(islice(tokens, self._random.randint(2, 6))):
            sleep(self._random.random() * self._plan.token_seconds)
            logprobs = [model.logprob(state, weights.fingerprints[-1]) for _, state in piece]
            call.append([token for token, _ in piece], logprobs)
            self._judge.appended(launch, rollout, call, call.tokens - len(piece))
        if call.ids[-1] == model.EOS or not call.remaining:
            call.seal(model.finish_reason(call.ids))
        return call

    def _wants_to_save(self):
        if self._plan.loses_nothing and not self._plan.gives_versions and self._job.run.redo():
            return False  # that would end the redo: a checkpoint can tell later tokens only by their version
        return self._random.random() < self._plan.checkpoint_chance

    def _save(self):
        """A block that raises may have left whole weights, and the job carries on without knowing."""
        version = self._weights.version
        with suppress(OSError):
            with self._job.checkpoint(version) as checkpoint:
                fails = self._faults.strikes("failed save")
                if not fails or self._random.random() < 0.7:
                    self._disk[checkpoint.number] = self._weights
                if fails:
                    raise OSError("the disk did not answer")
                if self._faults.strikes("crash before commit"):
                    self._die()
            return True
        return False

    def _die(self):
        getcurrent().process.kill()
        sleep(0)
