"""A job whose database or store goes away: the same results, and nothing wrong is reused afterwards."""

import asyncio
import math
import time

import numpy as np
import pytest

from prefix_ledger import Retry, errors, join_job, open_async_job, open_job
from prefix_ledger.audit.verify.verifier import verify
from prefix_ledger.client import protection
from tests.support.job import PROMPT, ask, generate
from tests.support.outages import PATIENCE, database_away, store_away
from tests.support.processes import wait_until
from tests.support.services.servers import Backup


def is_back(job):
    return wait_until(lambda: job._protection.is_up_to_date)


def test_training_goes_on_and_is_protected_again_by_the_next_save(learner, outage, url, caplog):
    with learner.open() as job:
        learner.train(job, range(2))
        with outage():
            learner.train(job, range(2, 4))
            learner.save(job, 4)
            assert job.metrics() == {"protected": 0}
            assert "carries on unprotected" in caplog.text
        is_back(job)
        learner.train(job, [4])
        assert not job.protected
        learner.save(job, 5)
        assert job.protected
        learner.train(job, range(5, 7))
        assert job.run.live() == []
    reached = learner.weights
    with learner.open(5) as job:
        learner.train(job, range(5, 7))
    assert learner.generated == []
    assert np.array_equal(learner.weights, reached)
    assert verify("job", url, store=True).ok


@pytest.mark.slow
def test_a_restart_from_weights_that_were_saved_in_an_outage_starts_from_them(learner, outage, caplog):
    with learner.open() as job:
        learner.train(job, range(1))
        with outage():
            learner.train(job, [1])
            learner.save(job, 2)
            job.finish()
            job.close()
    with learner.open(2) as job:
        assert "no checkpoint of weight version 2, so it starts from these weights" in caplog.text
        learner.train(job, [2])
    with learner.open(2) as job:
        learner.train(job, [2])
    assert learner.generated == []


def test_the_heads_weights_under_another_version_are_still_refused(learner):
    learner.life()
    learner.saved[9] = learner.saved[0]
    with pytest.raises(errors.CheckpointUnavailable):
        learner.open(9)
    assert learner.life() == []


@pytest.mark.parametrize("checked", [True, False])
def test_a_redo_ends_where_an_outage_began(learner, outage, checked):
    with learner.open(checked=checked) as job:
        learner.train(job, range(2))
        with outage():
            learner.train(job, [2])
        is_back(job)
        learner.train(job, range(3, 6))
    assert learner.life(6, checked=checked) == [2, 3, 4, 5]


@pytest.mark.slow
@pytest.mark.parametrize("checked", [True, False])
def test_after_an_outage_in_a_redo_no_later_token_is_reused(learner, outage, checked):
    learner.life(5, checked=checked)
    with learner.open(checked=checked) as job:
        learner.train(job, [0])
        with outage():
            learner.train(job, [1], reward=lambda step: -1)
        is_back(job)
        learner.train(job, range(2, 5))
    assert learner.generated == [1, 2, 3, 4]


def test_a_call_keeps_its_tokens_and_a_tool_runs_once(learner, outage):
    runs = []
    with learner.open() as job:
        rollout = job.rollout("a")
        first = generate(ask(rollout), 1, 2)
        job.flush()
        with outage():
            assert rollout.once("tool", lambda: runs.append(1) or "answer") == "answer"
            assert generate(first, 3).seal("stop").ids == [1, 2, 3]
            again = job.rollout("a")
            assert (again.once("tool", runs.clear), ask(again).result.prompt_ids) == ("answer", PROMPT)
            with pytest.raises(errors.AdmissionMismatch):
                ask(again, prompt=[4, 5, 6])
            second = generate(ask(again, "t1", [*PROMPT, 1, 2, 3, 9]), 7)
            assert second.seal("stop", complete=True).prompt_ids == [*PROMPT, 1, 2, 3, 9]
            assert (rollout.done, rollout.results(), runs) == (True, {"tool": "answer"}, [1])


def test_a_result_does_not_wait_again_for_an_outage_that_its_function_has_met(
    learner, impatient, tmp_path, monkeypatch
):
    with learner.open() as job:
        call = generate(ask(job.rollout("a")), 1)
        limits = [PATIENCE, math.inf]  # for the seal, and for the `once` around it
        monkeypatch.setattr(job._protection, "_seconds_left", lambda: limits.pop() if limits else 0)
        monkeypatch.setattr(job.shard._writer, "retry", Retry(timeout=math.inf))
        with store_away(tmp_path / "store"):
            assert call.rollout.once("tool", lambda: call.seal("stop").ids) == [1]


def test_a_slow_tool_is_no_outage(learner, impatient):
    with learner.open() as job:
        assert job.rollout("a").once("tool", lambda: time.sleep(PATIENCE + 0.5) or 1) == 1
        assert job.protected


def test_a_job_that_requires_the_ledger_stops(learner, outage, monkeypatch):
    monkeypatch.setattr(protection, "Retry", lambda: Retry(timeout=0.2))
    with learner.open(required=True) as job, outage(), pytest.raises(errors.Unreachable):
        learner.train(job, range(2))


def test_a_launch_that_was_fenced_meanwhile_exits(learner, impatient, postgres_server, database):
    with learner.open() as job:
        with database_away(postgres_server, database):
            learner.train(job, [0])
        with learner.open(), pytest.raises(errors.StaleLaunch):
            for step in range(1, 1000):
                learner.train(job, [step])
                time.sleep(0.01)


@pytest.mark.parametrize("is_of_this_launch", [True, False])
def test_a_database_that_is_put_back_from_a_backup_fences_nobody(
    learner, impatient, postgres_server, database, tmp_path, is_of_this_launch
):
    learner.life(1)
    backup = None if is_of_this_launch else Backup(postgres_server, database, tmp_path / "dump")
    with learner.open() as job:
        backup = backup or Backup(postgres_server, database, tmp_path / "dump")
        learner.train(job, range(3))
        backup.restore()
        time.sleep(1)  # in which the shard polls
        learner.train(job, range(3, 6))
        learner.save(job, 6)
        assert (learner.generated, job.protected) == ([1, 2, 3, 4, 5], False)


def test_processes_that_wait_in_turn_do_not_add_their_waits(learner, impatient, postgres_server, database):
    with learner.open(workers=["other"]) as job, join_job(job.invitation, "other") as worker:
        with database_away(postgres_server, database):
            job.rollout("a")
            wait_until(lambda: not worker.protected)
            generate(ask(worker.rollout("b")), 1).seal("stop", complete=True)
        is_back(job), is_back(worker)
        job.retire(["a", "b"])
        learner.save(job, 1)
        assert job.protected


def test_a_silent_worker_holds_up_one_save_and_no_other(learner, impatient, caplog):
    with learner.open(workers=["absent"]) as job:
        learner.save(job, 1)
        assert not job.protected
        learner.save(job, 2)
        assert (caplog.text.count("has had nothing from absent"), job.protected) == (1, False)
        assert "still not heard from absent" in caplog.text
        with join_job(job.invitation, "absent"):
            learner.save(job, 3)
        assert job.protected


@pytest.mark.parametrize("ask_for_the_next", ["next_batch", "next_step"])
def test_a_trainer_that_gets_no_recorded_batch_in_an_outage_has_ended_the_redo(
    learner, impatient, postgres_server, database, ask_for_the_next
):
    learner.life(2)
    with learner.open() as job:
        with database_away(postgres_server, database):
            assert not getattr(job, ask_for_the_next)()
        is_back(job)
        assert job.run.redo() == []


def test_under_asyncio(url, tmp_path, outage):
    async def tool():
        return "answer"

    async def main():
        async with open_async_job("job", url=url, store=tmp_path / "store", collect=False) as job:
            calls = [generate(await ask(rollout), 1) for rollout in await job.rollouts(["a", "b"])]
            with outage():
                results = await asyncio.gather(*(each.seal("stop") for each in calls))
                assert await calls[0].rollout.once("tool", tool) == "answer"
                assert await job.attempt(job.run.live, "unknown") == "unknown"
                await job.retire(["a", "b"])
            return [each.ids for each in results]

    assert asyncio.run(main()) == [[1], [1]]


def test_a_database_that_is_away_at_the_start_is_an_error(url, postgres_server, database):
    with database_away(postgres_server, database), pytest.raises(errors.LedgerError):
        open_job("job", url=url)
