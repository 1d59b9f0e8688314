"""Nothing wrong is taken in silence, and a bulk that is refused has changed nothing."""

import math

import numpy as np
import pytest

from prefix_ledger import CallRequest, Ending, errors
from tests.support.job import PROMPT, ask, generate


def test_a_bulk_with_one_wrong_item_names_it_and_changes_nothing(job):
    shard, good, bad = job.start("good", "bad")
    first, second = (generate(ask(rollout), 1) for rollout in (good, bad))
    before = job.column("SELECT count(*) FROM ledger.events")

    def calls(name="t1", prompt=PROMPT, sampling=None, rollout=bad, **options):
        wrong = CallRequest(rollout, name, prompt, sampling, max_tokens=5, **options)
        return lambda: shard.calls([CallRequest("new", "t1", PROMPT, max_tokens=5), wrong])

    endings = [
        Ending("abort"),
        Ending(np.ones(2)),
        Ending("stop", 1.5),
        Ending("stop", None, 2),
        Ending("stop", meta=[1]),
    ]
    mistakes = [
        *(calls(name=name) for name in ("", "a\nb", "x" * 257, 7)),
        calls(prompt={1: 2}),
        calls(sampling={"temperature": math.nan}),
        calls(rollout="bad\n"),
        calls(media=5),
        calls(on_mismatch=np.ones(2)),
        *(lambda ending=ending: shard.seal({first: "stop", second: ending}) for ending in endings),
        lambda: shard.complete({good: None, bad: {"reward": math.nan}}),
        lambda: shard.complete({good: None, bad: 0.5}),
        lambda: shard.rollouts({"new": None, "bad": {1: 2}}),
        lambda: shard.once("reward", [good, bad], lambda missing: [1, object()]),
        lambda: bad.complete(calls={"t0", "t1"}),
    ]
    for mistake in mistakes:
        with pytest.raises(errors.UsageError, match="'bad"):
            mistake()
    assert job.column("SELECT count(*) FROM ledger.events") == before


def test_numpy_numbers_work_wherever_numbers_do(job):
    shard, rollout = job.start(flush_seconds=np.float32(60), flush_tokens=np.int64(9))
    one = np.int32(1)
    call = ask(rollout, sampling={"min_tokens": one}, weight_version=one, max_staleness=one)
    call.append([one], [np.float16(-1)], weight_version=one)
    call.seal(np.str_("stop"), stop_reason=one, reasoning_tokens=one, complete=np.True_)
    assert shard.contribute(np.int64(job.run.prepare(1).number)).checkpoint == 1
    assert not shard.drain(np.float32(0))
    [result] = job.run.read("a")[0].calls
    assert (result.ids, result.stop_reason, result.reasoning_tokens) == ([1], 1, 1)


@pytest.mark.parametrize("write", ["flush", "seal"])
@pytest.mark.parametrize(("logprob", "warnings"), [(math.nan, 1), (math.inf, 1), (-math.inf, 0)])
def test_an_impossible_log_probability_is_warned_of_once(job, caplog, write, logprob, warnings):
    shard, *rollouts = job.start("a", "b")
    for rollout in rollouts:
        call = ask(rollout)
        call.append([1, 2], [-1.0, logprob])
        shard.flush() if write == "flush" else call.seal("stop")
    assert caplog.text.count("NaN or +inf") == warnings


def test_a_repeat_that_drops_something_is_warned_of_once(job, caplog):
    shard, rollout = job.start()
    call = generate(ask(rollout), 1)
    for _ in range(2):
        call.seal("stop", meta={"n": (1,)})
        rollout.complete({"reward": np.float32(1)})
        shard.rollout("a").complete({"reward": 1})
    assert caplog.text == ""
    for _ in range(2):
        rollout.complete({"reward": 2})
        call.seal("length")
        shard.rollout("a", {"task": 1})
    assert [caplog.text.count(each) for each in ("complete already", "sealed already", "admitted with")] == [1, 1, 1]
    assert job.run.read("a")[0].meta == {"reward": 1}
