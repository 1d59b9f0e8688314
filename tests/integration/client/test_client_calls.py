"""Calls: appending, cutting, sealing, and continuing after a crash."""

import tracemalloc

import numpy as np
import pytest

from prefix_ledger import CallRequest, Ending, errors
from tests.support.job import PROMPT, ask, generate
from tests.support.processes import wait_until


def test_a_call_continues_over_two_crashes_and_spends_its_budget_once(job):
    shard, rollout = job.start()
    generate(ask(rollout, sampling={"min_tokens": 5}), 1, 2, 3)
    shard, rollout = job.crash(shard)
    call = ask(rollout, sampling={"min_tokens": 5}, weight_version=1)
    assert (call.ids, call.remaining, call.sampling, call.done) == ([1, 2, 3], 7, {"min_tokens": 2}, False)
    generate(call, 4)
    shard, rollout = job.crash(shard, weight_version=1)
    call = generate(ask(rollout, sampling={"min_tokens": 5}, weight_version=2), 5)
    call.seal("tool_calls", stop_reason=77, reasoning_tokens=2, meta={"cost": np.float32(0.5)})
    rollout.complete(meta={"reward": 1.0})

    [trajectory] = job.run.read(job.run.completed())
    for result in (call.result, *trajectory.calls):
        assert (result.prompt_ids, result.ids, result.versions) == (PROMPT, [1, 2, 3, 4, 5], [0, 0, 0, 1, 2])
        assert result.logprobs == [-token / 7 for token in result.ids]
        assert result.spans == [(0, 3, 0), (3, 4, 1), (4, 5, 2)]
        assert (result.finish_reason, result.stop_reason, result.reasoning_tokens) == ("tool_calls", 77, 2)
        assert result.meta == {"cost": 0.5}
    assert (trajectory.meta, trajectory.attempt) == ({"reward": 1.0}, 3)
    assert job.events("refused") == []


def test_a_sealed_call_comes_back_done(job):
    shard, rollout = job.start()
    generate(ask(rollout), 1, 2).seal("stop", stop_reason="</a>", meta={"n": 1})
    ask(rollout, "empty").seal("content_filter")
    _, rollout = job.crash(shard)
    call = ask(rollout)
    assert (call.done, call.remaining, call.result.ids) == (True, 0, [1, 2])
    assert (call.result.stop_reason, call.result.meta) == ("</a>", {"n": 1})
    assert ask(rollout, "empty").result.ids == []
    with pytest.raises(errors.AlreadySealed):
        generate(call, 3)


@pytest.mark.parametrize(
    ("ids", "options", "ending"),
    [
        (range(10), {}, ("length", None, None)),
        ([1, 2], {"sampling": {"stop_token_ids": [2]}}, ("stop", 2, None)),
        ([1, 2], {"sampling": {"stop": "x"}, "ending": lambda ids: Ending("stop", "x", len(ids))}, ("stop", "x", 2)),
    ],
)
def test_a_prefix_that_had_ended_is_sealed_without_the_engine(job, ids, options, ending):
    shard, rollout = job.start()
    generate(ask(rollout, **options), *ids)
    _, rollout = job.crash(shard)
    result = ask(rollout, **options).result
    assert (result.ids, result.finish_reason, result.stop_reason, result.reasoning_tokens) == (list(ids), *ending)


def test_asking_again_continues_the_running_call(job):
    _, rollout = job.start()
    call = generate(ask(rollout), 1, 2)
    assert ask(rollout) is call
    with pytest.raises(errors.TokenCountMismatch):
        ask(rollout, prompt=[1])
    with pytest.raises(errors.AdmissionMismatch, match="top_k was the default and is 3"):
        ask(rollout, sampling={"top_k": 3})
    assert (call.seal("stop").ids, len(job.events("begin"))) == ([1, 2], 1)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"sampling": {"presence_penalty": 1}}, "not_continuable: presence_penalty"),
        ({"max_staleness": 1}, "stale: weight version 0 is more than 1 behind 2"),
        ({"sampling": {"presence_penalty": 1}, "continues": {"presence_penalty"}}, None),
        ({"max_staleness": 2}, None),
    ],
)
def test_resume_rules_restart_on_the_record(job, options, reason):
    shard, rollout = job.start()
    generate(generate(ask(rollout, **options), 1), 2, weight_version=2)
    _, rollout = job.crash(shard, weight_version=2)
    call = ask(rollout, weight_version=2, **options)
    assert generate(call, 3).seal("stop").ids == ([3] if reason else [1, 2, 3])
    assert job.events("begin")[-1].get("restart", "").startswith(reason or "")
    assert len(job.events("begin")) == (2 if reason else 1)


@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        ({"prompt": [*PROMPT, 904]}, errors.TokenCountMismatch, "another length: expected 3, got 4"),
        ({"prompt": [901, 902, 999]}, errors.AdmissionMismatch, "the prompt has other tokens"),
        ({"sampling": {"temperature": 0.5}}, errors.AdmissionMismatch, "temperature was the default and is 0.5"),
        ({"max_tokens": 11}, errors.AdmissionMismatch, "max_tokens was 10 and is 11"),
    ],
)
def test_a_mismatch_fails_closed_and_says_what_differs(job, changed, error, message):
    shard, *rollouts = job.start("a", "b")
    for rollout in rollouts:
        generate(ask(rollout), 1, 2)
    _, kept, restarted = job.crash(shard)
    with pytest.raises(error, match=message):
        ask(kept, **changed)
    assert ask(kept).ids == [1, 2]
    assert ask(restarted, on_mismatch="restart", **changed).ids == []
    assert message in job.events("begin")[-1]["restart"]


@pytest.mark.parametrize("sealed", [False, True])
@pytest.mark.parametrize("damage", ["remove", "flip", "swap"])
def test_a_damaged_payload_is_never_handed_out(job, damage, sealed):
    shard, *rollouts = job.start("a", "b")
    for rollout, ids in zip(rollouts, [(1, 2), (3, 4)], strict=True):
        call = generate(ask(rollout), *ids)
        call.seal("stop") if sealed else shard.flush()
    keys = job.column("SELECT key FROM ledger.protection ORDER BY rollout")
    ours, theirs = (job.store / "job" / ".packs" / key.partition("#")[0] for key in keys)
    _, rollout, _ = job.crash(shard)
    data = bytearray((theirs if damage == "swap" else ours).read_bytes())
    data[-9] ^= damage == "flip"
    ours.unlink()
    if damage != "remove":
        ours.write_bytes(data)

    for _ in range(2):
        with pytest.raises(errors.PayloadMissing if damage == "remove" else errors.PayloadCorrupt):
            ask(rollout)
    call = ask(rollout, on_mismatch="restart")
    assert generate(call, 9).seal("stop").ids == [9]
    assert job.events("begin")[-1]["restart"].startswith("payload_")


@pytest.mark.parametrize(
    ("ids", "logprobs", "options", "error"),
    [
        ([1, 2], [-1.0], {}, errors.UsageError),
        ([-1], [0], {}, errors.UsageError),
        ([2**32], [0], {}, errors.UsageError),
        ([1.5], [0], {}, errors.UsageError),
        (np.ones((1, 2), int), np.ones((1, 2)), {}, errors.UsageError),
        (b"abcd", [0], {}, errors.UsageError),
        ([1], [None], {}, errors.UsageError),
        ([1], [0], {"weight_version": 1.5}, errors.UsageError),
        ([1], [0], {"arrays": {"mask": [1]}}, errors.UsageError),
        ([1], [0], {"weight_version": 2}, errors.WeightsRegressed),
        ([1] * 10, [0] * 10, {}, errors.OverBudget),
    ],
)
def test_a_bad_append_adds_nothing(job, ids, logprobs, options, error):
    _, rollout = job.start()
    call = generate(ask(rollout, weight_version=3), 5)
    with pytest.raises(error):
        call.append(ids, logprobs, **options)
    assert call.seal("stop").ids == [5]


def test_a_bad_seal_leaves_the_call_running(job):
    _, rollout = job.start()
    call = generate(ask(rollout), 1)
    with pytest.raises(errors.Invalid, match="aborted call is continued"):
        call.seal("abort")
    with pytest.raises(errors.Invalid, match="reasoning_tokens"):
        call.seal("stop", reasoning_tokens=2)
    assert job.column("SELECT state FROM ledger.protection") == []
    assert generate(call, 2).seal("stop").ids == [1, 2]


def test_numpy_values_and_per_token_arrays_survive_a_crash(job):
    experts = np.arange(12, dtype=np.int16).reshape(3, 2, 2)
    shard, rollout = job.start()
    call = ask(rollout, prompt=np.array(PROMPT), max_tokens=np.int64(10))
    call.append(np.array([1, 2]), np.float32([-0.5, -0.25]), arrays={"experts": experts[:2]})
    _, rollout = job.crash(shard)
    call = ask(rollout)
    call.append([3], [-1], arrays={"experts": experts[2:]})
    call.seal("stop")
    rollout.complete()
    [result] = job.run.read("a")[0].calls
    assert (result.ids, result.logprobs) == ([1, 2, 3], [-0.5, -0.25, -1])
    np.testing.assert_array_equal(result.arrays["experts"], experts, strict=True)


@pytest.mark.peers
def test_tensors_are_taken_as_they_are(job):
    import torch

    _, rollout = job.start()
    call = ask(rollout, prompt=torch.tensor(PROMPT))
    logprobs = torch.tensor([-0.5, -2.0], dtype=torch.bfloat16, requires_grad=True)
    call.append(torch.tensor([1, 2]), logprobs, arrays={"entropy": logprobs * 2})
    result = call.seal("stop")
    rollout.complete(meta={"reward": torch.tensor(0.5)})
    assert (result.ids, result.logprobs, result.arrays["entropy"].tolist()) == ([1, 2], [-0.5, -2], [-1, -4])
    assert job.run.read("a")[0].meta == {"reward": 0.5}


@pytest.mark.parametrize(
    ("pace", "versions", "cuts"),
    [({"flush_seconds": 0.05}, [0], [1]), ({"flush_tokens": 2}, [0, 0], [2]), ({}, [0, 1], [1, 1])],
)
def test_the_background_cuts_by_time_size_and_weight_version(job, pace, versions, cuts):
    _, rollout = job.start(**pace)
    call = ask(rollout)
    for version in versions:
        generate(call, 1, weight_version=version)
    wait_until(lambda: job.column("SELECT tokens FROM ledger.calls") == [len(versions)])
    assert [cut["tokens"] for cut in job.events("cut")] == cuts


def test_bulk_forms_take_one_transaction_and_one_pack(job):
    shard, *rollouts = job.start(*(f"r{n}" for n in range(300)))
    calls = shard.calls(CallRequest(rollout, "t0", PROMPT, max_tokens=5) for rollout in rollouts)
    for number, call in enumerate(calls):
        generate(call, number)
    shard.flush()
    shard.seal({call: Ending("stop", 3) if number else "length" for number, call in enumerate(calls)})
    shard.complete({rollout: {"n": number} for number, rollout in enumerate(rollouts)})
    batch = job.run.read(job.run.completed())
    job.run.retire(batch)

    assert [(each.meta["n"], each.calls[0].ids) for each in batch] == [(n, [n]) for n in range(300)]
    assert [each.calls[0].finish_reason for each in batch[:2]] == ["length", "stop"]
    assert job.column("SELECT count(DISTINCT at) FROM ledger.events GROUP BY type") == [1] * 8
    assert (len(job.packs("chunk")), len(job.packs("terminal"))) == (1, 1)


def test_one_failure_in_a_bulk_spoils_no_neighbour(job):
    shard, dropped, kept = job.start("a", "b")
    job.run.retire("a", "dropped")
    with pytest.raises(errors.RolloutRetired):
        shard.calls(CallRequest(each, "t0", PROMPT, max_tokens=10) for each in (dropped, kept, kept, "new"))
    assert generate(ask(kept), 1).seal("stop").ids == [1]
    assert len(job.events("begin")) == 2


def test_a_bulk_seal_raises_the_failure_of_the_first_call_that_failed(job):
    names = [f"r{n}" for n in range(200)]
    shard, *rollouts = job.start(*names)
    calls = shard.calls(CallRequest(rollout, "t0", PROMPT, max_tokens=5) for rollout in rollouts)
    job.run.retire(names[1:], "dropped")
    with pytest.raises(errors.RolloutRetired) as raised:
        shard.seal(dict.fromkeys(calls, "stop"))
    assert (raised.value.details["rollout"], calls[0].done) == ("r1", True)


def test_a_buffered_token_takes_under_16_bytes(job):
    _, rollout = job.start(flush_tokens=10**9)
    call = ask(rollout, max_tokens=10**6)
    tracemalloc.start()
    for token in range(0, 200_000, 20):
        call.append([token] * 20, [-0.1] * 20)
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert used / call.tokens < 16
