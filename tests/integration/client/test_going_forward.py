"""A job that restarts from its redo log, and what makes it roll back or end the redo instead."""

import asyncio
import logging
import pickle

import pytest

from prefix_ledger import errors, open_async_job, open_job
from prefix_ledger.audit.verify.verifier import verify
from tests.support.job import NO_TIMED_FLUSH, ask, generate


class Loop:
    """Steps of two rollouts with four tokens each. `generated` counts what its engine was asked for."""

    def __init__(self, url, store):
        self.options = {"url": url, "store": store, "collect": False, "flush_seconds": NO_TIMED_FLUSH}
        self.generated = self.first_token = 0

    def open(self, weight_version=0, **options):
        self.generated = 0
        return open_job("job", weight_version=weight_version, **{**self.options, **options})

    def batch(self, job, step, tokens=4, **options):
        batch = job.rollouts([f"{step}.0", f"{step}.1"])
        for rollout in batch:
            call = ask(rollout, **{"weight_version": step, **options})
            self.generated += (missing := tokens - call.tokens)
            if not call.done:
                generate(call, *range(self.first_token, self.first_token + missing))
                if tokens == 4:
                    call.seal("stop")
        return batch

    def train(self, job, *steps):
        for step in steps:
            job.retire(self.batch(job, step))

    def crash_in_step(self, step, **options):
        with self.open(**options) as job:
            self.train(job, *range(step))
            self.batch(job, step, tokens=3)


@pytest.fixture
def loop(url, tmp_path):
    return Loop(url, tmp_path / "store")


def with_tokens(job):
    return sorted(set(job.column("SELECT rollout FROM ledger.calls WHERE tokens > 0")))


def test_a_restart_generates_nothing_again(loop, url, caplog):
    caplog.set_level(logging.INFO, "prefix_ledger")
    with loop.open() as job:
        assert (job.went_forward, job.run.launch, job.shard.incarnation, job.run.meta) == (False, 1, 1, None)
        loop.train(job, 0, 1)
        with job.checkpoint(2):
            pass
        loop.train(job, 2, 3)
        loop.batch(job, 4, tokens=3)
    assert job.run.kept.seconds == 0
    for crash_after in ([2], [2, 3]):
        with loop.open(2) as job:
            assert job.run.redo() == [("trained", ["2.0", "2.1"]), ("trained", ["3.0", "3.1"])]
            assert (job.went_forward, job.run.kept.rollouts, job.run.kept.tokens) == (True, 6, 22)
            assert job.run.kept.seconds > 0
            loop.train(job, *crash_after)
            assert loop.generated == 0
    with loop.open(2) as job:
        loop.train(job, 2, 3, 4)
        assert (loop.generated, job.run.redo()) == (2, [])
    assert "goes forward from weight version 2 with all the later work: 22 tokens of 6 rollouts" in caplog.text
    assert [each for each in caplog.records if each.levelno > logging.INFO] == []
    assert verify("job", url, store=True).ok


@pytest.mark.parametrize(("loaded", "redone"), [(0, 2), (2, 0)])
def test_after_a_crash_in_a_save_either_weights_will_do(loop, loaded, redone):
    with pytest.raises(OSError, match="disk"), loop.open() as job:
        loop.train(job, 0, 1)
        with job.checkpoint(2):
            loop.batch(job, 2, tokens=3)
            job.flush()
            raise OSError("the disk is full")
    with loop.open(loaded) as job:
        assert (job.went_forward, len(job.run.redo())) == (True, redone)
        loop.train(job, *range(loaded, 3))
        assert loop.generated == 2


def test_a_checkpoint_needs_newer_weights_and_aborts_one_that_was_left_open(loop):
    with loop.open(5) as job:
        with pytest.raises(errors.UsageError, match="above 5"), job.checkpoint(5):
            pass
        with pytest.raises(OSError, match="disk"), job.checkpoint(6):
            raise OSError("the disk is full")
        with job.checkpoint(6, label="again"):
            pass
        assert [(each.weight_version, each.label) for each in job.run.checkpoints()] == [(5, None), (6, "again")]


def test_a_checkpoint_in_mid_redo_keeps_the_rest(loop):
    loop.crash_in_step(3)
    with loop.open() as job:
        loop.train(job, 0)
        with job.checkpoint(1):
            pass
    with loop.open(1) as job:
        loop.train(job, 1, 2, 3)
        assert loop.generated == 2


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"forward": False}, "forward=False"),
        ({"from_scratch": True}, "from scratch"),
        ({"fingerprint": None}, "this launch has no fingerprint"),
        ({"fingerprint": {"adam": {"lr": 0.2}, "system": "Be nice"}}, "adam.lr was 0.1 and is 0.2, system differs"),
    ],
)
def test_a_rollback_says_why(loop, job, caplog, options, reason):
    fingerprint = {"adam": {"lr": 0.1}, "system": "Be brief"}
    loop.crash_in_step(2, fingerprint=fingerprint)
    with loop.open(fingerprint=fingerprint) as same:
        assert (same.went_forward, same.run.meta) == (True, None)
    with loop.open(**{"fingerprint": fingerprint, **options}) as other:
        assert (other.went_forward, other.run.live(), other.run.restored.weight_version) == (False, [], 0)
    assert reason in caplog.text
    assert "Be " not in caplog.text + str(job.column("SELECT data FROM ledger.events"))


def test_older_weights_roll_back_and_unknown_ones_are_refused(loop, caplog):
    with loop.open() as job:
        for step in range(3):
            loop.train(job, step)
            with job.checkpoint(step + 1):
                pass
        with pytest.raises(errors.CheckpointUnavailable, match=r"no checkpoint of weight version 1\. It holds 2, 3"):
            loop.open(1, required=True)
        loop.train(job, 3)  # that fenced nothing
    with loop.open(2) as job:
        assert (job.went_forward, job.run.live()) == (False, [])
        loop.train(job, 2)
        job.finish()
    assert "not the weights that it last saved" in caplog.text
    with loop.open(2) as job:
        assert not job.went_forward
    assert "it had finished" in caplog.text


def test_a_run_without_a_redo_log_rolls_back(job, loop, caplog):
    shard, _ = job.start()
    job.save(shard, weight_version=4)
    with loop.open(4) as opened:
        assert (opened.went_forward, opened.rollout("a").attempt > 1) == (False, True)
    assert "without a redo log" in caplog.text


def test_a_batch_out_of_order_ends_the_redo(loop, job, caplog):
    loop.crash_in_step(3)
    with loop.open() as again:
        loop.train(again, 0)
        again.retire(loop.batch(again, 1)[0])
        assert (with_tokens(job), again.run.redo()) == (["1.1"], [])
    assert "redo at weight version 1, because a batch has other rollouts than the recorded one. 4 roll" in caplog.text
    with loop.open() as again:
        assert again.run.redo() == [("trained", ["0.0", "0.1"]), ("trained", ["1.0"])]


def test_the_order_after_a_departure_is_the_one_that_made_the_newest_weights(job):
    def finish(run, *names):
        shard = job.join()
        for rollout in shard.rollouts(names):
            generate(ask(rollout), 1).seal("stop", complete=True)

    finish(run := job.launch(redo=True), "a", "b", "c", "late")
    for name, outcome in [("a", "trained"), ("late", "dropped"), ("b", "trained")]:
        run.retire(name, outcome)
    run = job.launch(redo=True)
    assert (run.redo(), run.completed()) == ([("trained", ["a"]), ("dropped", ["late"]), ("trained", ["b"])], ["c"])
    run.retire("a")
    run.retire("c")
    assert run.completed() == ["b", "late"]
    run = pickle.loads(pickle.dumps(job.launch(redo=True)))
    assert (run.redo(), run.completed()) == ([("trained", ["a"]), ("trained", ["c"])], ["b", "late"])
    assert job.column("SELECT rollout FROM ledger.redo ORDER BY position") == ["a", "c"]


def test_skipping_a_batch_is_refused_with_the_ways_out_and_ends_the_redo_once(loop, caplog):
    loop.crash_in_step(3)
    with loop.open() as again:
        with pytest.raises(errors.WeightsRegressed, match=r"forward=False.*on_mismatch"):
            loop.batch(again, 1, weight_version=0, on_mismatch="fail")
        again.retire(loop.batch(again, 1, weight_version=0, on_mismatch="restart"))
    assert caplog.text.count("ends its redo") == 1


def test_a_trainer_can_end_the_redo_itself(loop, job):
    loop.crash_in_step(3)
    with loop.open() as again:
        again.run.end_redo(1)
    assert with_tokens(job) == ["0.0", "0.1", "1.0", "1.1"]


def test_a_damaged_trajectory_fails_one_read_and_not_every_start(job):
    run, shard = job.launch(redo=True), job.join()
    for step in range(3):
        before = set(job.packs("terminal"))
        generate(ask(shard.rollout(str(step)), weight_version=step), 1).seal("stop", complete=True)
        run.retire(str(step))
        if step == 1:
            (set(job.packs("terminal")) - before).pop().unlink()
    run = job.launch(redo=True)
    run.retire(run.read("0"))
    with pytest.raises(errors.PayloadMissing, match="starts again"):
        run.read("1")
    run = job.launch(redo=True)
    assert (run.redo(), with_tokens(job)) == ([("trained", ["0"])], ["0"])


def test_a_call_that_restarts_with_other_tokens_ends_the_redo(loop, job, caplog):
    loop.crash_in_step(3)
    with loop.open() as again:
        loop.train(again, 0)
        fetched_early = again.rollout("2.0")
        with pytest.raises(errors.AdmissionMismatch):
            loop.batch(again, 1, sampling={"top_k": 2}, on_mismatch="fail")
        assert len(with_tokens(job)) == 6
        loop.first_token = 5
        again.retire(loop.batch(again, 1, sampling={"top_k": 2}))
        assert (with_tokens(job), ask(fetched_early, weight_version=2).tokens) == ([], 0)
        loop.train(again, 2, 3)
    assert (
        caplog.text.count("ends its redo at weight version 1, because the tokens or results in the batch of '1.0'") == 1
    )
    with loop.open() as again:
        loop.train(again, 0)
        again.retire(loop.batch(again, 1, sampling={"top_k": 2}))
        loop.train(again, 2, 3)
        assert loop.generated == 0


@pytest.mark.parametrize("complete", [False, True])
def test_a_trainer_that_cannot_catch_up_keeps_the_turns_of_its_own_weights(loop, job, url, complete):
    def turn(rollout, number, version):
        call = ask(rollout, f"t{number}", weight_version=version, on_mismatch="restart")
        return call.result if call.done else generate(call, 10 * version + number).seal("stop")

    with loop.open() as first:
        for rollout in (batch := first.rollouts(["a", "b", "c"])):
            rollout.once("task", lambda: "stored")
            for version in range(3):
                turn(rollout, version, version)
            if complete:
                rollout.complete()
        first.retire(batch)
    with loop.open() as again:
        a, b, c = batch = again.rollouts(["a", "b", "c"])
        turn(b, 0, 0)
        for rollout in (a, b, c):
            assert rollout.once("task", lambda: "fresh") == "stored"
            for number in range(3):
                turn(rollout, number, 0)
            rollout.complete()
        assert [[call.ids for call in each.calls] for each in again.run.read(["a", "b", "c"])] == [[[0], [1], [2]]] * 3
        with again.checkpoint(1):
            pass
    seals = job.column("SELECT rollout FROM ledger.events WHERE type = 'seal' AND call = 't0'")
    assert (seals, verify("job", url, store=True).ok) == (["a", "b", "c"], True)


@pytest.mark.parametrize("damaged", ["call", "result"])
@pytest.mark.parametrize("again", [1, 2])
def test_a_damaged_payload_ends_the_redo_there_unless_it_is_made_again_the_same(loop, job, damaged, again):
    def step(opened, number, value=1):
        [rollout] = opened.rollouts([str(number)])
        call, before = ask(rollout, weight_version=number), set(job.packs("terminal"))
        packs = {"call": set()}
        if not call.done:
            generate(call, value).seal("stop")
            packs["call"] = set(job.packs("terminal")) - before
        rollout.once("reward", iter([value]).__next__)  # as if by chance: a lambda would show it as a setting
        opened.retire(rollout)
        return {**packs, "result": set(job.packs("terminal")) - before - packs["call"]}

    with loop.open() as first:
        [pack] = [step(first, number) for number in range(3)][1][damaged]
    pack.write_bytes(pack.read_bytes()[:-3] + b"???")
    with loop.open() as second:
        generated = [bool(step(second, number, again)["call"]) for number in range(3)]
        assert generated == [False, damaged == "call", again != 1]
    with loop.open() as third:
        assert [step(third, number) for number in range(3)] == [{"call": set(), "result": set()}] * 3


def test_superseding_a_rollout_of_the_redo_log_ends_the_redo(loop, job):
    loop.crash_in_step(3)
    with loop.open() as again:
        again.run.supersede(["0.1", "2.0"], carry=False)
    assert with_tokens(job) == ["0.0"]


@pytest.mark.parametrize("forward", [True, False])
@pytest.mark.parametrize("change", [{"sampling": {"temperature": 0.5}}, {"prompt": [7, 8]}, {"max_tokens": 9}], ids=str)
def test_a_job_generates_again_what_it_now_asks_for_in_another_way(loop, url, caplog, forward, change):
    with loop.open() as job:
        loop.batch(job, 2, tokens=3, weight_version=0)
        job.shard.complete(loop.batch(job, 1, weight_version=0))
        with job.checkpoint(1):
            pass
    with loop.open(1, forward=forward) as job:
        for step in (1, 2):
            batch = loop.batch(job, step, **change)
            with pytest.raises((errors.AdmissionMismatch, errors.TokenCountMismatch)):  # now it is a name used twice
                loop.batch(job, step)
            job.retire(batch)
    assert (loop.generated, caplog.text.count("a stored call is generated again")) == (16, 1)
    assert verify("job", url, store=True).ok


def test_a_job_that_takes_its_rollouts_in_another_order_generates_them_under_its_own_weights(loop):
    loop.crash_in_step(3)
    with loop.open() as job:
        job.retire(loop.batch(job, 2, weight_version=0))
        job.retire(loop.batch(job, 1))
    assert loop.generated == 16


@pytest.mark.parametrize("released", [1, 9])
def test_a_job_starts_from_weights_whose_checkpoint_was_released(loop, caplog, released):
    """Version 1 is older than `keep` reaches. Version 9 was pushed out by the saves of a restart from older weights."""
    for first, saves in {0: [1, 2, 9], 2: [3, 4]}.items():
        with loop.open(first) as job:
            for version in saves:
                with job.checkpoint(version):
                    pass
    with loop.open(released) as job:
        loop.train(job, released)
    assert f"no checkpoint of weight version {released}, so it starts from these weights" in caplog.text
    with loop.open(released) as job:
        loop.train(job, released)
    assert loop.generated == 0


def test_a_label_on_a_new_run_gets_an_empty_checkpoint(job):
    with pytest.raises(errors.CheckpointUnavailable):
        job.launch(label="base")
    run = job.launch(["w0", "w1"], redo=True, label="base")
    assert (run.restored.label, run.shards, job.join().incarnation) == ("base", ["w0", "w1"], 1)
    run.admit("a", "w1")
    assert job.launch(["w0"], redo=True, label="base").live("w0") == ["a"]
    with pytest.raises(errors.CheckpointUnavailable):
        job.launch(redo=True, label="other")
    assert job.launch(redo=True, label="base", forward=False).live() == []


def test_a_job_collects_its_own_run(loop, job):
    with loop.open(collect=True) as collecting:
        loop.train(collecting, 0)
        assert job.packs("terminal")
        collecting.finish()
    assert job.packs("terminal") == []


def test_an_async_job(loop):
    async def step(job):
        rollout = await job.rollout("a")
        call = await ask(rollout)
        if not call.done:
            await generate(call, 1).seal("stop")
        await job.retire(rollout)
        return call.done, rollout.attempt

    async def main():
        async with open_async_job("job", **loop.options) as job:
            await step(job)
        async with await open_async_job("job", **loop.options) as job:
            assert (await job.run.redo(), await step(job)) == ([("trained", ["a"])], (True, 2))
            async with job.checkpoint(1) as checkpoint:
                assert (await checkpoint.status()).ready
            await job.finish()

    asyncio.run(main())


def test_bad_arguments_fence_nothing(loop):
    with loop.open() as job:
        with pytest.raises(errors.UsageError, match="async with"), open_async_job("job", **loop.options):
            pass
        for options in [{"weight_version": -1}, {"flush_seconds": 0}, {"fingerprint": object()}, {"forward": "no"}]:
            with pytest.raises(errors.UsageError):
                loop.open(**options)
        loop.train(job, 0)
