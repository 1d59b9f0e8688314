"""Jobs that must go forward with the code that they have: partial rollouts, damage, and saves that raised."""

import itertools
from contextlib import suppress

import pytest

from prefix_ledger import errors
from prefix_ledger.audit.verify.verifier import verify
from tests.support.job import ask, generate


def partial_rollouts(learner, *, asks_again, complete=False, rate=1e-3, waits=0):
    """A call gets two tokens in each step, after `waits` steps without any. Gives what each step saw and generated."""
    seen, generated, calls = [], 0, {}
    with learner.open() as job:
        for step in range(5):
            calls[f"{step}"] = None
            for name in calls:
                if asks_again or calls[name] is None:
                    calls[name] = ask(job.rollout(name), max_tokens=6, weight_version=step)
                call = calls[name]
                while call.tokens < 2 * (step - int(name) + 1 - waits):
                    generate(call, 100 * step + call.tokens, weight_version=step)
                    generated += 1
                if not call.remaining:
                    call.seal("length", complete=complete)
            seen.append({name: (call.ids, call.done) for name, call in calls.items()})
            learner.update(step, rate if step == 2 else 1e-3)
            job.retire([calls.pop(name).rollout for name in list(calls) if calls[name].done])
    return seen, generated


@pytest.mark.parametrize("waits", [0, 1])
@pytest.mark.parametrize("complete", [False, True])
def test_a_call_that_went_on_under_later_weights_shows_its_tokens_as_they_catch_up(learner, url, complete, waits):
    seen, generated = partial_rollouts(learner, asks_again=True, complete=complete, waits=waits)
    assert generated > 0
    for _ in range(2):
        assert partial_rollouts(learner, asks_again=True, complete=complete, waits=waits) == (seen, 0)
    assert verify("job", url, store=True).ok


def held_calls(learner, rate):
    """One long call, asked for once, gets a token in each step. Gives its ids after each step's generation."""
    seen, generated = [], []
    with learner.open() as job:
        call = ask(job.rollout("long"), max_tokens=4, weight_version=0)
        for step in range(4):
            while call.tokens <= step:
                generate(call, step, weight_version=step)
                generated.append(step)
            seen.append(call.ids)
            if step == 3:
                call.seal("length", complete=True)
            learner.train(job, [step], rate=rate if step == 1 else 1e-3)
    return seen, generated


def test_a_call_that_the_job_holds_catches_up_by_itself_or_starts_again_when_the_redo_ends(learner, url):
    seen, _ = held_calls(learner, 1e-3)
    assert held_calls(learner, 1e-3) == (seen, [])
    assert held_calls(learner, 5e-3) == ([[0], [0, 1], [2, 2, 2], [2, 2, 2, 3]], [2, 2, 2, 3])
    assert verify("job", url, store=True).ok


def test_a_call_that_hides_tokens_takes_no_more_and_survives_a_save(learner):
    with learner.open() as job:
        call = ask(job.rollout("long"), weight_version=0)
        for step in range(3):
            generate(call, step, weight_version=step)
            learner.train(job, [step])
    with learner.open() as job:
        call = ask(job.rollout("long"), weight_version=0)
        assert (call.ids, call.logprobs, call.spans, call.remaining) == ([0], [0.0], [(0, 1, 0)], 9)
        for refused in (lambda: generate(call, 9), lambda: call.seal("stop")):
            with pytest.raises(errors.WeightsRegressed):
                refused()
        learner.train(job, [0])
        learner.save(job, 1)
    with learner.open(1) as job:
        learner.train(job, [1, 2])
        assert generate(ask(job.rollout("long"), weight_version=3), 3).ids == [0, 1, 2, 3]


@pytest.mark.parametrize("dies_after_the_repair", [False, True])
@pytest.mark.parametrize("damaged", [0, 1], ids=["call", "tool"])
def test_the_turns_after_a_damaged_payload_start_again(learner, job, damaged, dies_after_the_repair):
    fresh = itertools.count().__next__

    def agent(turns=3):
        with learner.open() as opened:
            rollout, context = opened.rollout("a"), [1]
            for turn in range(turns):
                if not (call := ask(rollout, f"t{turn}", context, weight_version=0)).done:
                    generate(call, fresh()).seal("stop")
                context = [*context, *call.ids, rollout.once(f"tool-{turn}", fresh)]
            return context

    first = agent()
    [key] = job.column("SELECT data ->> 'key' FROM ledger.events WHERE type = 'seal' ORDER BY position")[damaged:][:1]
    (job.store / "job" / ".packs" / key.partition("#")[0]).unlink()
    if dies_after_the_repair:
        agent(1)
    repaired = agent()
    assert [old == new for old, new in zip(first, repaired, strict=True)] == [True, bool(damaged), *[False] * 5]
    assert agent() == repaired


@pytest.mark.slow
@pytest.mark.parametrize("loaded", [0, 1, 2, 3])
@pytest.mark.parametrize("options", [{}, {"forward": False}])
def test_after_saves_that_raised_any_of_their_weights_will_do(learner, url, loaded, options):
    with learner.open() as job:
        for step in range(3):
            learner.train(job, [step])
            with suppress(OSError), job.checkpoint(step + 1, label="a label", meta={"step": step}):
                learner.saved[step + 1] = learner.weights
                raise OSError
        learner.train(job, [3])
    for again in (options, {}):
        with learner.open(loaded, **again) as job:
            assert job.run.restored.meta == ({"step": loaded - 1} if loaded else None)
            learner.train(job, range(loaded, 4))
        assert [step for step in learner.generated if step != loaded] == (list(range(loaded + 1, 4)) if again else [])
    assert verify("job", url, store=True).ok


def test_the_weights_of_a_save_that_raised_reuse_nothing_once_the_job_has_left_their_past(learner):
    with learner.open() as job:
        learner.train(job, range(2))
        with suppress(OSError), job.checkpoint(2):
            learner.saved[2] = learner.weights
            raise OSError
    learner.life(training={"rate": 1.0})
    with pytest.raises(errors.CheckpointUnavailable):
        learner.open(2, required=True)
    with learner.open(2) as job:
        assert (job.went_forward, job.run.live()) == (False, [])
