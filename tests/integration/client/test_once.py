"""Stored results of tools and rewards, and rollouts that are found by name."""

import asyncio
import hashlib
import itertools
import json
from array import array

import numpy as np
import pytest

from prefix_ledger import AsyncLedger, CallRequest, errors
from prefix_ledger.audit.verify.verifier import verify
from prefix_ledger.core.digests import canonical_json
from prefix_ledger.core.once_format import StoredResult
from tests.support.job import PROMPT, ask, generate


def never(*_):
    raise AssertionError("the function ran again")


def answer(rollout, name="t0", *ids, **options):
    call = ask(rollout, name, **options)
    if not call.done:
        generate(call, *(ids or (1, 2))).seal("stop")
    return call


def transactions(job, since):
    return job.column("SELECT array_agg(op::text ORDER BY position) FROM ledger_state.events WHERE position > %s "
                      "GROUP BY xmin::text ORDER BY min(position)", since)  # fmt: skip


def position(job):
    return job.column("SELECT max(position) FROM ledger.events")[0]


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        (None, None),
        (b"", b""),
        (b"\0\n\xff12", b"\0\n\xff12"),
        ("问题\0\ud800", "问题\0\ud800"),
        ({"id": (1, np.float32(0.5)), 2: np.arange(2)}, {"id": [1, 0.5], "2": [0, 1]}),
    ],
)
def test_a_result_is_the_same_the_first_time_and_after_a_crash(job, url, given, stored):
    shard, rollout = job.start()
    answer(rollout)
    assert rollout.once("t0", lambda: given) == rollout.once("t0", never) == stored

    shard, rollout = job.crash(shard)
    assert answer(rollout).ids == [1, 2]
    assert rollout.once("t0", never) == stored
    rollout.complete()
    [trajectory] = job.run.read("a")
    assert ([call.name for call in trajectory.calls], trajectory.results) == (["t0"], {"t0": stored})
    assert verify("job", url, store=True).ok


def test_a_result_is_never_in_the_log(job):
    _, rollout = job.start()
    rollout.once("tool", lambda: {"secret": "hunter2"})
    rollout.complete()
    assert (
        job.column("SELECT position FROM ledger_state.events WHERE data::text || answer::text LIKE '%%hunter2%%'") == []
    )


def test_only_the_results_after_a_changed_call_are_computed_again(job):
    shard, rollout = job.start()
    fresh = itertools.count().__next__

    def agent(rollout, **second):
        answer(rollout, "t0")
        first = rollout.once("first", fresh)
        answer(rollout, "t1", on_mismatch="restart", **second)
        return first, rollout.once("second", fresh)

    assert agent(rollout) == (0, 1)
    shard, rollout = job.crash(shard)
    assert agent(rollout, sampling={"temperature": 0.5}) == (0, 2)
    shard, rollout = job.crash(shard)
    assert agent(rollout, sampling={"temperature": 0.5}) == (0, 2)


def test_complete_keeps_the_results_that_were_skipped_unless_they_are_out_of_date(job):
    shard, rollout = job.start()
    for turn in ("t0", "t1"):
        answer(rollout, turn)
        rollout.once(turn, lambda turn=turn: turn)
    _, rollout = job.crash(shard)
    answer(rollout, "t1", prompt=[5], on_mismatch="restart")
    assert rollout.results() == {"t0": "t0"}
    rollout.complete()
    assert job.run.read("a")[0].results == {"t0": "t0"}


def test_nothing_is_stored_of_a_failure(job):
    _, rollout = job.start()
    with pytest.raises(ZeroDivisionError):
        rollout.once("tool", lambda: 1 / 0)
    with pytest.raises(errors.UsageError, match="JSON or bytes"):
        rollout.once("tool", object)
    for name, function in [("", int), ("x" * 201, int), (7, int), ("tool", 7)]:
        with pytest.raises(errors.UsageError):
            rollout.once(name, function)
    assert rollout.once("tool", lambda: 3) == 3


def test_a_damaged_result_is_computed_again(job, caplog):
    shard, rollout = job.start()
    rollout.once("tool", lambda: 1)
    [pack] = job.packs("terminal")
    _, rollout = job.crash(shard)
    pack.write_bytes(pack.read_bytes()[:-1] + b"?")
    assert rollout.once("tool", lambda: 2) == 2
    assert "damaged" in caplog.text


def test_a_batch_computes_only_what_is_missing(job):
    shard, *rollouts = job.start("a", "b", "c")
    rollouts[1].once("reward", lambda: "stored")
    before = position(job)
    assert shard.once("reward", rollouts, lambda missing: [each.name for each in missing]) == ["a", "stored", "c"]
    assert transactions(job, before) == [["begin", "seal"] * 2]
    with pytest.raises(errors.UsageError, match="each of 3"):
        shard.once("other", rollouts, lambda missing: [1])


def test_tasks_that_ask_at_once_agree(job, url):
    job.launch()
    fresh = itertools.count()

    async def tool():
        await asyncio.sleep(0)
        return next(fresh)

    async def main():
        async with await AsyncLedger.connect(url) as ledger:
            rollout = await (await ledger.join("job", "w0")).rollout("a")
            return await asyncio.gather(*(rollout.once("tool", tool) for _ in range(4)))

    assert asyncio.run(main()) == [0] * 4


def test_a_complete_rollout_gives_what_is_stored_after_the_same_checks(job):
    shard, rollout = job.start()
    answer(rollout, weight_version=3)
    rollout.once("reward", lambda: 0.5)
    rollout.complete()
    for each in (rollout, shard.rollout("a")):
        assert (each.done, ask(each, weight_version=3).result.ids, each.once("reward", never)) == (True, [1, 2], 0.5)
        assert each.results() == {"reward": 0.5}
        for error, asked in [
            (errors.WeightsRegressed, {"weight_version": 2}),
            (errors.TokenCountMismatch, {"prompt": [1]}),
            (errors.AdmissionMismatch, {"sampling": {"top_k": 2}}),
            (errors.RolloutComplete, {"name": "t1"}),
        ]:
            with pytest.raises(error):
                ask(each, **{"weight_version": 3, **asked})
        with pytest.raises(errors.RolloutComplete):
            each.once("other", never)


@pytest.mark.parametrize("complete", [False, True])
def test_a_call_from_newer_weights_restarts_on_request(job, complete):
    shard, rollout = job.start()
    answer(rollout, "t0", weight_version=1)
    answer(rollout, "t1", weight_version=3)
    rollout.once("reward", lambda: "old")
    if complete:
        rollout.complete()
    rollout = job.join().rollout("a")
    assert ask(rollout, "t0", weight_version=2, on_mismatch="restart").done
    answer(rollout, "t1", 7, weight_version=2, on_mismatch="restart")
    assert (rollout.done, rollout.once("reward", lambda: "new")) == (False, "new")
    rollout.complete()
    assert [call.ids for call in job.run.read("a")[0].calls] == [[1, 2], [7]]
    assert job.events("begin")[-2]["restart"].startswith("weights_regressed")
    shard.close()


def test_a_call_by_name_takes_one_transaction_to_open_and_one_to_end(job):
    job.launch()
    shard, before = job.join(), position(job)
    [call] = shard.calls([CallRequest("a", "t0", PROMPT, max_tokens=4)])
    assert generate(call, 5).seal("stop", complete={"reward": 1}).ids == [5]
    assert transactions(job, before) == [["admit", "begin"], ["seal", "complete"]]
    assert (call.rollout.done, job.run.read("a")[0].meta) == (True, {"reward": 1})
    assert shard.calls([CallRequest("a", "t0", PROMPT, max_tokens=4)])[0].result.ids == [5]


def test_a_rollout_by_name_is_admitted_once_and_then_found(job):
    job.launch(["w0", "w1"]).admit("theirs", "w1")
    shard = job.join()
    rollout = shard.rollout("a", {"task": 1})
    assert shard.rollouts(["b", "a", "b"])[1] is rollout
    assert (job.run.live(), rollout.meta) == (["theirs", "a", "b"], {"task": 1})
    job.run.supersede("a", carry=True)
    assert shard.rollout("a").attempt == 2
    job.run.retire("a")
    with pytest.raises(errors.RolloutRetired):
        shard.rollout("a")
    with pytest.raises(errors.RolloutExists, match="'w1'"):
        shard.rollout("theirs")


def test_a_call_made_inside_a_function_stays_in_the_trajectory_and_binds_the_result(job):
    def agent(rollout, function):
        answer(rollout, "plan")
        result = rollout.once("outer", lambda: rollout.once("inner", function))
        answer(rollout, "answer")
        return result

    shard, rollout = job.start()
    assert agent(rollout, lambda: answer(rollout, "sub-agent").ids) == [1, 2]
    shard, rollout = job.crash(shard)
    assert agent(rollout, never) == [1, 2]
    rollout.complete()
    assert [call.name for call in job.run.read("a")[0].calls] == ["plan", "sub-agent", "answer"]
    rollout = job.join().rollout("a")
    answer(rollout, "sub-agent", 7, prompt=[5], on_mismatch="restart")
    assert agent(rollout, lambda: "again") == "again"


def test_a_result_holds_whatever_the_order_in_which_its_calls_are_asked_for(job):
    shard, rollout = job.start()
    first, second, third = (ask(rollout, name) for name in "abc")
    for call in (third, first):
        generate(call, 1).seal("stop")
    rollout.once("tool", lambda: 1)
    generate(second, 1).seal("stop")
    for order in ("abc", "ca", ""):
        shard, rollout = job.crash(shard)
        for name in order:
            answer(rollout, name)
        assert rollout.once("tool", never) == 1


def test_a_results_size_does_not_grow_with_the_turns_before_it(job):
    _, rollout = job.start()
    for turn in range(40):
        answer(rollout, f"turn-{turn}")
        rollout.once(f"tool-{turn}", lambda: "ok")
    sizes = job.column("SELECT (data ->> 'bytes')::int FROM ledger.events WHERE type = 'seal' AND call LIKE 'tool-%%'")
    assert max(sizes) - min(sizes) <= 4


def test_a_result_of_format_2_holds_until_its_call_changes(job, monkeypatch):
    def as_format_2(result):
        identities = [[call.terms.admission, call.durable_digest] for call in rollout._state.calls.values()]
        digest = hashlib.sha256(canonical_json(identities)).hexdigest()
        whole = json.dumps([result.calls, digest, False, len(result.data)]).encode() + b"\n" + result.data
        return array("I", whole + bytes(-len(whole) % 4))

    shard, rollout = job.start()
    answer(rollout)
    with monkeypatch.context() as patch:
        patch.setattr(StoredResult, "to_words", as_format_2)
        rollout.once("reward", lambda: "old")
    _, rollout = job.crash(shard)
    assert rollout.once("reward", never) == "old"
    answer(rollout, prompt=[5], on_mismatch="restart")
    assert rollout.once("reward", lambda: "new") == "new"
