"""Checkpoints, launches and shards."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from prefix_ledger import Ledger, errors
from prefix_ledger.client.link import Link
from prefix_ledger.postgres import schema
from tests.support.job import ask, generate
from tests.support.processes import wait_until


def test_commit_reports_the_shards_and_gives_what_it_released(job):
    run = job.launch(["w0", "w1"], keep=1)
    run.admit("a", "w0")
    busy, idle = job.join("w0"), job.join("w1")
    generate(ask(busy.rollouts()[0]), 1)
    first = run.prepare(4, label="step-4", meta={"path": "ckpt/4"})
    assert wait_until(lambda: busy.checkpoint_due) == first.number
    busy.contribute(first.number)
    status = first.wait(timeout=0)
    assert (status.ready, list(status.contributed), status.missing, status.cut) == (False, ["w0"], ["w1"], 1)
    with pytest.raises(errors.DuplicateFragment):
        busy.contribute(first)
    idle.contribute(first)
    assert (busy.checkpoint_due, first.wait().ready, first.commit()) == (None, True, [])
    assert first.timings.keys() == {
        "total_save_seconds",
        "barrier_wait_seconds",
        "exclusive_hold_seconds",
        "snapshot_commit_seconds",
    }
    assert first.timings["exclusive_hold_seconds"] > 0

    [released] = job.save(busy, idle, weight_version=5)
    assert (released.number, released.label, released.meta) == (1, "step-4", {"path": "ckpt/4"})
    run.finish()
    [head] = run.checkpoints()
    head.release()
    assert run.checkpoints() == []


def test_a_commit_that_times_out_aborts_and_names_the_missing(job):
    run = job.launch(["w0", "w1"])
    checkpoint = run.prepare(0)
    job.join("w0").contribute(checkpoint)
    with pytest.raises(errors.MissingFragments, match="no fragment from w1") as raised:
        checkpoint.commit(timeout=0.05)
    assert (raised.value.details["shards"], checkpoint.status().state) == (["w1"], "aborted")


def test_without_a_checkpoint_it_starts_from_scratch_and_says_so(job, caplog):
    job.launch(meta={"model": "m"}).admit("a", "w0")
    for wanted in ({"label": "step-1"}, {"checkpoint": 1}):
        with pytest.raises(errors.CheckpointUnavailable):
            job.launch(**wanted)
        with pytest.raises(errors.CheckpointUnavailable):
            job.ledger.start_or_restore("other", ["w0"], job.store, **wanted)
    assert job.ledger.attach("job").launch == 1
    run = job.launch()
    assert (run.launch, run.restored, run.live(), run.meta) == (2, None, [], {"model": "m"})
    assert "from scratch" in caplog.text


def _just_ahead_of_the_restore(monkeypatch, action):
    send, waiting = Link.send, [action]

    def overtaken(link, commands):
        commands = list(commands)
        if waiting and commands[0]["op"] == "restore":
            waiting.pop()()
        return send(link, commands)

    monkeypatch.setattr(Link, "send", overtaken)


def test_a_first_checkpoint_that_is_committed_during_a_restart_is_restored(job, monkeypatch):
    shard, rollout = job.start()
    generate(ask(rollout), 1)
    _just_ahead_of_the_restore(monkeypatch, lambda: job.save(shard))
    assert job.launch().restored.number == 1
    assert ask(job.join().rollouts()[0]).ids == [1]


def test_a_head_that_is_released_during_a_restart_means_from_scratch(job, monkeypatch):
    job.save(job.start()[0])
    job.run.finish()
    _just_ahead_of_the_restore(monkeypatch, job.run.checkpoints()[0].release)
    run = job.launch()
    assert (run.launch, run.restored, run.live()) == (2, None, [])


def test_a_checkpoint_of_an_abandoned_branch_is_not_taken_for_the_head(job):
    job.save(job.start()[0])
    job.launch(from_scratch=True)
    assert job.launch().restored is None


def test_a_label_commits_the_checkpoint_that_only_lacked_its_commit(job):
    shard, rollout = job.start()
    generate(ask(rollout), 1)
    shard.contribute(job.run.prepare(7, label="step-7", meta={"path": "ckpt/7"}))
    restored = job.launch(label="step-7").restored
    assert (restored.number, restored.weight_version, restored.meta) == (1, 7, {"path": "ckpt/7"})
    assert ask(job.join().rollouts()[0], weight_version=7).ids == [1]

    job.run.prepare(8, label="step-8")
    with pytest.raises(errors.CheckpointUnavailable):
        job.launch(label="step-8")


def test_the_same_admit_runs_before_and_after_a_crash(job):
    shard, *_ = job.start("a", "b")
    job.run.retire("b")
    job.crash(shard)
    assert job.run.admit({"a": None, "c": {"prompt": 3}}, "w0") == ["c"]
    with pytest.raises(errors.RolloutExists):
        job.run.admit("c", "w0")
    with pytest.raises(errors.RolloutRetired):
        job.run.admit("b", "w0")
    assert job.run.admit(["a", "b", "c", "d"], "w0", exist_ok=True) == ["d"]
    assert {each.name: each.meta for each in job.join().rollouts()} == {"a": None, "c": {"prompt": 3}, "d": None}


def test_fewer_shards_inherit_rollouts_and_states(job):
    run = job.launch(["w0", "w1", "w2"])
    run.admit("a", "w1")
    shards = [job.join(name) for name in run.shards]
    generate(ask(shards[1].rollouts()[0]), 1)
    checkpoint = run.prepare(0)
    for shard in shards:
        shard.contribute(checkpoint, state=shard.name.encode())
    checkpoint.commit()

    assert job.launch(["w0", "x"]).shards == ["w0", "x"]
    stayed, newcomer = job.join("w0"), job.join("x")
    assert (stayed.state, stayed.inherited, stayed.rollouts()) == (b"w0", {"w2": b"w2"}, [])
    assert (newcomer.state, newcomer.inherited) == (None, {"w1": b"w1"})
    assert ask(newcomer.rollouts()[0]).ids == [1]

    job.run.reshard(["w0", "x"], moves={"a": "w0"})
    assert job.join("w0").inherited == {"w1": b"w1", "w2": b"w2"}


def test_a_damaged_state_fails_closed(job):
    shard, _ = job.start()
    checkpoint = job.run.prepare(0)
    shard.contribute(checkpoint, state=b"tools")
    checkpoint.commit()
    job.packs("state")[0].unlink()
    with pytest.raises(errors.PayloadMissing, match="saved state of shard 'w0'"):
        job.join()


def test_no_call_begins_between_the_state_and_the_fragment(job):
    shard, early, late = job.start("a", "b")
    call = generate(ask(early), 1)
    with ThreadPoolExecutor() as pool:
        asked = []

        def state():
            asked.append(pool.submit(ask, late))
            call.seal("stop")  # generation goes on
            shard.flush()
            return b"state"

        shard.watch(state)
        job.run.prepare(0).commit()
        asked[0].result()
    shard.flush()
    order = "SELECT type FROM ledger.events WHERE type IN ('begin', 'seal', 'fragment') ORDER BY position"
    assert job.column(order) == ["begin", "seal", "fragment", "begin"]


def test_a_failing_callback_is_tried_again_and_its_text_not_logged(job, caplog):
    shard, rollout = job.start()
    outcomes = iter([RuntimeError("SECRET PROMPT"), b"state"])

    def state():
        if isinstance(outcome := next(outcomes), Exception):
            raise outcome
        return outcome

    shard.watch(state)
    job.run.prepare(0).commit()
    assert ask(rollout).ids == []
    assert "RuntimeError in state" in caplog.text
    assert "SECRET" not in caplog.text
    assert job.join().state == b"state"


def test_tokens_from_newer_weights_wait_for_the_fragment(job):
    shard, rollout = job.start()
    call = generate(ask(rollout, weight_version=1), 1)
    checkpoint = job.run.prepare(1)
    generate(call, 2, weight_version=2)
    for too_early in (shard.flush, lambda: call.seal("stop")):
        with pytest.raises(errors.CheckpointDue):
            too_early()
    assert shard.contribute(checkpoint).fell_back == 1
    assert call.seal("stop").versions == [1, 2]
    checkpoint.commit()
    job.launch()
    assert ask(job.join().rollouts()[0], weight_version=1).ids == [1]


def test_a_watching_shard_seals_newer_weights_once_it_has_contributed(url, job):
    job.launch().admit("a", "w0")
    with Ledger.connect(url, poll_seconds=3600) as unhurried:
        shard = unhurried.join("job", "w0")
        shard.watch()
        call = ask(shard.rollouts()[0])
        checkpoint = job.run.prepare(1)
        assert generate(call, 1, weight_version=2).seal("stop").ids == [1]
        assert checkpoint.status().ready


@pytest.mark.parametrize("fence", ["restore", "finish", "join"])
@pytest.mark.parametrize("notices", ["by polling", "by a refusal"])
def test_a_fenced_shard_stops(url, job, fence, notices):
    old_run = job.launch()
    old_run.admit("a", "w0")
    with Ledger.connect(url, poll_seconds=0.02 if notices == "by polling" else 3600) as ledger:
        shard = ledger.join("job", "w0")
        call = ask(shard.rollouts()[0], max_tokens=10**6)
        {"restore": job.launch, "finish": old_run.finish, "join": job.join}[fence]()
        error = errors.StaleIncarnation if fence == "join" else errors.StaleLaunch
        with pytest.raises(error):
            wait_until(lambda: call.append([1], [0])) if notices == "by polling" else call.seal("stop")
        for action in (shard.rollouts, shard.flush, lambda: generate(call, 1), lambda: shard.checkpoint_due):
            with pytest.raises(error):
                action()
    if fence == "restore":
        for action in (old_run.completed, lambda: old_run.prepare(0), lambda: old_run.read("a")):
            with pytest.raises(errors.StaleLaunch):
                action()


def test_a_rollout_that_the_trainer_drops_stops_alone(job):
    shard, dropped, kept = job.start("a", "b")
    calls = [ask(rollout) for rollout in (dropped, kept)]
    shard.flush()
    for call in calls:
        generate(call, 1)
    job.run.retire("a", "dropped")
    shard.flush()
    with pytest.raises(errors.RolloutRetired):
        generate(calls[0], 2)
    assert job.column("SELECT state FROM ledger.protection ORDER BY state") == ["condemned", "protected"]
    assert job.save(shard) == []


def test_sigterm_flushes_and_a_drain_loses_no_token(job):
    shard, rollout = job.start()
    shard.watch(lambda: b"state")
    previous = signal.getsignal(signal.SIGTERM)
    try:
        shard.flush_on_sigterm()
        call = generate(ask(rollout), 1)
        assert not shard.draining
        os.kill(os.getpid(), signal.SIGTERM)
        wait_until(lambda: job.column("SELECT tokens FROM ledger.calls") == [1])
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert shard.draining
    assert not shard.drain(timeout=0)

    checkpoint = job.run.prepare(0, last=True)
    wait_until(lambda: shard.checkpoint_due)
    committing = threading.Thread(target=checkpoint.commit)
    committing.start()
    generate(call, 2)
    assert shard.drain()
    committing.join()
    job.launch()
    shard = job.join()
    assert (shard.state, ask(shard.rollouts()[0]).ids) == (b"state", [1, 2])


def test_a_folder_that_is_not_the_runs_is_refused(job, empty_url, tmp_path):
    job.launch()
    schema.migrate(empty_url)
    (tmp_path / "mine" / "job").mkdir(parents=True)
    (tmp_path / "mine" / "job" / "thesis.pdf").touch()
    with Ledger.connect(empty_url) as other:
        for taken in (job.store, tmp_path / "mine"):
            with pytest.raises(errors.WrongStore, match="not empty"):
                other.start_or_restore("job", ["w0"], taken)
        assert other.start_or_restore("job", ["w0"], tmp_path / "free").launch == 1
    with pytest.raises(errors.UsageError, match="store cannot change"):
        job.ledger.start_or_restore("job", ["w0"], tmp_path / "free")


def test_a_machine_without_the_store_fences_nobody(url, job):
    shard, rollout = job.start()
    job.store.rename(job.store.with_name("unmounted"))
    with Ledger.connect(url) as elsewhere:
        for fencing in (lambda: elsewhere.join("job", "w0"), lambda: elsewhere.start_or_restore("job", ["w0"])):
            with pytest.raises(errors.WrongStore, match="mounted"):
                fencing()
    assert not job.store.exists()
    assert shard.rollouts() == [rollout]


def test_the_default_store_is_closed_to_other_users(job, ledger_home):
    assert job.ledger.start_or_restore("job", ["w0"]).store == (ledger_home / "store").as_uri()
    assert (ledger_home / "store").stat().st_mode & 0o077 == 0
