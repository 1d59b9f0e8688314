"""Asking for a call again in the same process, against asking for it after a crash."""

import itertools

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from prefix_ledger import Ending, Ledger, errors
from tests.support.commands import Commands
from tests.support.job import PROMPT, ask, generate
from tests.support.processes import wait_until

_names = map(str, itertools.count())
_FIRST = st.fixed_dictionaries(
    {
        "sampling": st.sampled_from(
            [{}, {"seed": 1}, {"regex": "a+"}, {"extra_body": {"n": 2}}, {"stop_token_ids": [2], "min_tokens": 2}]
        ),
        "max_tokens": st.sampled_from([3, 9]),
    }
)
_POLICY = st.fixed_dictionaries(
    {
        "weight_version": st.integers(0, 3),
        "on_mismatch": st.sampled_from(["fail", "restart"]),
        "max_staleness": st.sampled_from([None, None, 1]),
        "continues": st.sampled_from([(), ("seed",)]),
        "ending": st.sampled_from([None, lambda ids: Ending("stop", "x") if ids[-1] == 3 else None]),
    }
)
_CHANGE = st.sampled_from([{}] * 5 + [{"prompt": [1]}, {"sampling": {"top_k": 2}}, {"media": b"cat"}])
_TOKENS = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 3)), max_size=3).map(sorted)


def outcome(rollout, request):
    try:
        call = ask(rollout, **request)
    except errors.LedgerError as error:
        return type(error), error.details.get("differs")
    found = call.ids, call.done and call.result.finish_reason, call.sampling
    return found, (call if call.done else generate(call, 7)).seal("stop").versions


@pytest.mark.slow
@settings(max_examples=80, suppress_health_check=list(HealthCheck))
@given(first=_FIRST, tokens=_TOKENS, sealed=st.sampled_from([False, False, True]), change=_CHANGE, policy=_POLICY)
def test_both_ways_agree(job, first, tokens, sealed, change, policy):
    if job.run is None:
        job.launch()
        job.shard = job.join()
    here, elsewhere = rollouts = job.shard.rollouts([next(_names), next(_names)])
    for rollout in rollouts:
        call = ask(rollout, **first)
        for version, token in tokens:
            generate(call, token, weight_version=version)
        if sealed:
            call.seal("tool_calls")
    elsewhere.suspend()
    request = first | change | policy
    assert outcome(here, request) == outcome(job.shard.rollout(elsewhere.name), request)


@pytest.mark.parametrize("flushed", [False, True])
def test_a_restart_is_on_the_record_and_spares_the_other_calls(job, flushed):
    shard, rollout = job.start()
    grammar = {"sampling": {"json_schema": {"type": "object"}}}
    old, sibling = generate(ask(rollout, **grammar), 1), generate(ask(rollout, "t1"), 2)
    if flushed:
        shard.flush()
    new = ask(rollout, **grammar)
    with pytest.raises(errors.StaleAttempt, match="restarted"):
        generate(old, 3)
    job.save(shard)
    generate(new, 4).seal("stop")
    generate(sibling, 5).seal("stop", complete=True)
    assert [call.ids for call in job.run.read("a")[0].calls] == [[4], [2, 5]]
    assert job.events("begin")[-1]["restart"].startswith("not_continuable: json_schema")
    assert job.events("refused") == []


def test_what_rests_on_a_sealed_call_that_restarts_is_left_behind(job):
    _, rollout = job.start()
    for name in ("t0", "t1", "t2"):
        generate(ask(rollout, name), 1).seal("stop")
        rollout.once(name, lambda: "old")
    generate(ask(rollout, "t1", [*PROMPT, 5], on_mismatch="restart"), 2).seal("stop")
    assert rollout.once("t1", lambda: "new") == "new"
    rollout.complete()
    [trajectory] = job.run.read("a")
    assert ([call.ids for call in trajectory.calls], trajectory.results) == ([[1], [2]], {"t0": "old", "t1": "new"})


def test_media_are_in_the_admission_and_not_in_the_settings_or_the_log(job):
    shard, rollout = job.start()
    generate(ask(rollout, media=[b"CANARY"]), 1)
    _, rollout = job.crash(shard)
    with pytest.raises(errors.AdmissionMismatch, match=r"media differ.*rollout\.once.*on_mismatch"):
        ask(rollout, media=[b"other"])
    call = ask(rollout, media=[b"CANARY"])
    assert (call.ids, call.sampling) == ([1], {})
    assert "CANARY" not in str(job.events("begin"))


def test_rows_for_the_prompt_survive_a_crash_and_a_rewrite(job):
    experts = np.arange(8, dtype="u1").reshape(4, 2)
    shard, rollout = job.start()
    generate(ask(rollout, "left out"), 9).seal("stop")
    call = ask(rollout, prompt=[*PROMPT, 9], max_tokens=1)
    for wrong in ({"e": np.zeros(5)}, {"e": np.zeros(1), "f": np.zeros(2)}, {}, [1]):
        with pytest.raises(errors.UsageError):
            call.set_prompt_arrays(wrong)
    call.set_prompt_arrays({"e": experts})
    generate(call, 1)
    _, rollout = job.crash(shard)
    ask(rollout, "left out")
    assert ask(rollout, prompt=[*PROMPT, 9], max_tokens=1).done
    rollout.complete(calls=["t0"])
    np.testing.assert_array_equal(job.run.read("a")[0].calls[0].prompt_arrays["e"], experts, strict=True)


def test_a_fenced_shard_that_asks_for_a_rollout_which_has_moved_hears_that_it_is_fenced(job, url):
    job.launch(["w0", "w1"])
    with Ledger.connect(url, poll_seconds=3600) as ledger:
        shard = ledger.join("job", "w0")
        wait_until(lambda: shard._writer.poller._newest[0])  # its only poll
        job.ledger.apply([Commands("job").restore(from_scratch=True), Commands("job", launch=2).admit("a", "w1")])
        with pytest.raises(errors.StaleLaunch):
            shard.rollout("a")
