"""A crash within a call changes nothing that the trainer learns from. docs/guides/training.md lists the cases."""

import pytest

from tests.support.jobs import parity_engine as engine
from tests.support.jobs import parity_job
from tests.support.jobs.parity_engine import after
from tests.support.jobs.parity_job import ROLLOUTS, everywhere, in_every_call
from tests.support.processes import wait_until

job, unbroken = parity_job.job, parity_job.unbroken

EURO = "€".encode()
LENGTHS = {name: engine.kind_of(name).tokens for name in ROLLOUTS}


def test_the_unbroken_run_ends_calls_in_every_way(unbroken):
    fields = ("finish_reason", "stop_reason", "tokens", "reasoning_tokens")
    endings = {name: {tuple(call[f] for f in fields) for call in each["calls"]} for name, each in unbroken.items()}
    assert endings == {
        "stop_string.0": {("stop", "<END>", 54, 27)},
        "eos.0": {("stop", None, 50, 27)},
        "length.0": {("length", None, 60, 27)},
        "stop_token.0": {("stop", engine.CALL_TOOL, 55, None)},
        "bare_length.0": {("length", None, 58, None)},
    }
    for each in unbroken.values():
        first, second = each["calls"]
        assert second["prompt_ids"][:-8] == first["prompt_ids"] + first["ids"]
        assert len(set(first["logprobs"] + second["logprobs"])) == 2 * first["tokens"]


def test_three_crashes_in_a_row_within_one_call(job, unbroken):
    job.start()
    for tokens in (10, 20, 30):
        job.each("generate", 1, tokens)
        job.checkpoint()
        job.crash_and_restore()
        assert job.calls(1) == everywhere(("offered", tokens))
    assert job.finish() == unbroken
    assert job.requests(1) == everywhere([0, 10, 20, 30])
    assert job.regenerated() == {}


def test_three_crashes_of_the_shard_alone_cost_only_the_uncut_tokens(job, unbroken):
    shard = job.start()
    for tokens in (10, 20, 30):
        shard.generate(0, tokens)
        shard.flush()
        shard.generate(0, tokens + 1)
        shard = job.restart_shard()
    assert job.finish() == unbroken
    assert job.regenerated() == {(name, 0): [10, 20, 30] for name in ROLLOUTS}


@pytest.mark.parametrize("point", ["before restore", "after restore", "after join", "after consume"])
def test_a_crash_during_the_restore_itself(job, unbroken, point):
    job.start().generate(1, 20)
    saved = job.checkpoint()
    job.crash()
    if point.endswith("restore"):
        job.new_trainer().dies_at(point, "start", ["a"])
    elif point == "after join":
        job.launch, _ = job.new_trainer().start(["a"])
        job.new_shard("a").dies_at(point, "join")
    else:
        job.restore()
        job.shards["a"].dies_at(point, "finish")
        assert len(job.events("consume")) == 1
    assert job.crash_and_restore() == saved
    assert job.launch == (2 if point == "before restore" else 3)
    assert job.finish() == unbroken
    assert job.requests(1) == everywhere([0, 20])
    assert job.regenerated() == {}


@pytest.mark.parametrize("point", ["mid-write chunk", "before cut", "after cut"])
def test_completion_during_a_checkpoints_cut(job, unbroken, point):
    shard = job.start()
    shard.generate(1, 20)
    saved = job.trainer.prepare()
    shard.trap(point, "pause")
    shard.in_background("contribute", saved)
    shard.wait_until_paused()
    shard.in_background("finish_those_in_hand")
    wait_until(lambda: (ROLLOUTS[0], 1) in job.work("sealing"))
    first, *others = ROLLOUTS
    assert job.calls(1).items() >= everywhere(("running", 20 if point == "after cut" else 0), others).items()
    shard.release()
    shard.background_results()
    assert job.trainer.read() == unbroken
    job.trainer.commit()
    job.crash_and_restore()
    # A seal does not wait for another call's upload, so it may reach the ledger before the fragment or after it.
    sealed = {first: ("sealed", engine.kind_of(first).tokens)} if job.calls(1)[first][0] == "sealed" else {}
    assert job.calls(1) == everywhere(("offered", 20)) | sealed
    assert job.finish() == unbroken
    assert job.regenerated() == in_every_call(1, 20, rollouts=others if sealed else ROLLOUTS)
    assert job.refusals() == []


def test_completion_between_the_states_capture_and_the_cut(job, unbroken):
    shard, first = job.start(), ROLLOUTS[0]
    shard.generate(1, 20)
    saved = job.trainer.prepare()
    shard.trap("state taken", "pause")
    shard.in_background("contribute", saved)
    shard.wait_until_paused()
    shard.in_background("finish", [first])
    wait_until(lambda: job.calls(1)[first][0] == "sealed")
    shard.release()
    shard.background_results()
    assert [event[0] for event in job.events("fragment", "complete")] == ["fragment", "complete"]
    job.trainer.commit()
    job.crash_and_restore()
    assert job.calls(1) == {**everywhere(("offered", 20)), first: ("sealed", LENGTHS[first])}
    assert job.finish() == unbroken
    assert job.regenerated() == {}
    assert job.repeated_tool_calls() == {(first, 1)}  # the restored tool had not heard of it


def test_completion_just_after_the_cut(job, unbroken):
    shard = job.start()
    shard.generate(1, 20)
    saved = job.trainer.prepare()
    shard.contribute(saved)
    shard.finish()
    job.trainer.retire(ROLLOUTS)
    job.let_the_collector_catch_up()
    job.trainer.commit()
    assert job.held_by(saved, 1) == {"chunk": len(ROLLOUTS)}
    job.crash_and_restore()
    assert job.finish() == unbroken
    assert job.requests(1) == everywhere([0, 20])


@pytest.mark.parametrize("successors", [1, 3])
@pytest.mark.parametrize("state", ["offered", "running"])
def test_successor_checkpoints_carry_a_restored_call(job, unbroken, state, successors):
    job.start(keep=1).generate(1, 20)
    first, tokens, chunks = job.checkpoint(), 20, 1
    job.crash_and_restore()
    for _ in range(successors):
        if state == "running":
            tokens, chunks = tokens + 5, chunks + 1
            job.each("generate", 1, tokens)
        saved = job.checkpoint()
        assert job.calls(1) == everywhere((state, tokens))
        assert job.held_by(saved, 1) == {"chunk": chunks * len(ROLLOUTS)}
    assert job.checkpoint_states()[first] == "released"
    assert job.crash_and_restore() == saved
    assert job.finish() == unbroken
    assert job.requests(1) == everywhere([0, tokens] if state == "offered" else [0, 20, tokens])
    assert job.regenerated() == {}


def test_a_successor_checkpoint_carries_a_call_that_is_consumed_and_has_no_new_token(job, unbroken):
    job.start(keep=1).generate(1, 20)
    job.checkpoint()
    job.crash_and_restore()
    job.each("generate", 1, 20)
    assert job.calls(1) == everywhere(("running", 20))
    job.checkpoint()
    job.crash_and_restore()
    assert job.finish() == unbroken
    assert job.regenerated() == {}


def test_the_first_checkpoint_after_the_seal_holds_the_terminal_row_and_not_the_prefix(job, unbroken):
    job.start(keep=1).generate(0, 20)
    first = job.checkpoint()
    job.crash_and_restore()
    job.each("generate", 1, 0)
    job.let_the_collector_catch_up()
    assert job.held_by(first, 0) == {"chunk": len(ROLLOUTS)}
    assert job.held_by(job.checkpoint(), 0) == {"terminal": len(ROLLOUTS)}
    chunks = "SELECT DISTINCT state FROM ledger.protection WHERE run = %s AND kind = 'chunk'"
    wait_until(lambda: job.rows(chunks) == [("deleted",)])
    job.crash_and_restore()
    assert job.finish() == unbroken
    assert job.regenerated() == {}


@pytest.mark.parametrize(
    ("rollouts", "state"),
    [
        pytest.param(["stop_string.0", "eos.0", "stop_token.0"], "resumed", id="terminal"),
        pytest.param(["length.0", "bare_length.0"], "exhausted", id="exhausted"),
    ],
)
def test_a_restored_prefix_that_has_ended_does_not_call_the_engine(job, unbroken, rollouts, state):
    job.start().generate(1, only=rollouts)
    job.checkpoint()
    job.crash_and_restore()
    assert job.calls(1) == {name: ("offered", LENGTHS[name]) for name in rollouts}
    assert job.finish() == unbroken
    assert [answer["state"] for _, _, answer in job.events("consume")] == [state] * len(rollouts)
    assert job.requests(1) == everywhere([0])


@pytest.mark.parametrize(
    "said",
    [
        pytest.param(b"<think>wei", id="inside reasoning"),
        pytest.param(b"</th", id="inside the closing marker"),
        pytest.param(b"</think>", id="on the closing marker"),
        pytest.param(b" <EN", id="inside what only looks like a stop string"),
        pytest.param(b"<END", id="inside a stop string"),
        pytest.param(EURO[:1], id="after one byte of three"),
        pytest.param(EURO[:2], id="after two bytes of three"),
    ],
)
def test_a_cut_at_an_awkward_place(job, unbroken, said):
    name, tokens = "stop_string.0", after(said)
    job.start().generate(0, tokens, only=[name])
    job.checkpoint()
    job.crash_and_restore()
    assert job.calls(0) == {name: ("offered", tokens)}
    assert job.finish() == unbroken
    assert bytes(unbroken[name]["calls"][0]["ids"][:tokens]).endswith(said)
    assert job.requests(0)[name] == [0, tokens]
    assert job.regenerated() == {}


def test_a_cut_inside_a_stop_string_restarts_on_an_engine_that_would_miss_it(job, unbroken):
    name, tokens = "stop_string.0", after(b"<END")
    job.start().generate(0, tokens, only=[name])
    job.checkpoint()
    job.crash_and_restore()
    job.each("forget_stop_strings")
    assert job.finish() == unbroken
    [reason] = [fields["restart"] for _, fields, _ in job.events("begin") if fields.get("restart")]
    assert reason.startswith("not_continuable: stop")
    assert job.regenerated() == in_every_call(0, 0, tokens, [name])
