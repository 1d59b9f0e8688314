"""verl's synchronous trainer through SIGKILL of its whole cluster, with the plug-in and without."""

import re
from collections import Counter

import pytest

from tests.support.processes import run_cli
from tests.support.verl.jobs import PLUG_IN, ROLLOUT, Job

pytestmark = [pytest.mark.isolated, pytest.mark.timeout(1400)]

# An epoch has four steps, so the redo crosses into the second.
STEPS = {"trainer.total_training_steps": 7, "trainer.save_freq": 3, "trainer.test_freq": 5}
IN_STEP_6 = {"version": 5, "held": 4, "holds": [{"versions": [5], "at": 36}]}
WORKERS = f"{ROLLOUT}.agent.num_workers"


@pytest.fixture(scope="module")
def unbroken_job(tmp_path_factory, model, module_url):
    return Job(tmp_path_factory.mktemp("unbroken"), model, module_url, {**STEPS, "+prefix_ledger.run": "unbroken"})


@pytest.fixture(scope="module")
def unbroken(unbroken_job):
    return unbroken_job.run({WORKERS: 3})


def repeated(killed, resumed):
    """What the kill cost: the tokens of steps 4 to 6 that were generated before it, and again after it."""
    places = Counter((sample, version) for sample, version, _ in killed.generated())
    again = Counter((sample, version) for sample, version, _ in resumed.generated() if version < 5)
    in_flight = {each for each in killed.generated() if each[1] == 5}
    assert set(again) <= set(places)
    return again.total() + len(in_flight.intersection(resumed.generated()))


def test_a_kill_in_mid_call_and_past_a_save_gives_the_unbroken_batches(tmp_path, model, url, unbroken):
    job = Job(tmp_path, model, url, {**STEPS, "+prefix_ledger.run": "killed"})
    killed = job.killed(
        {WORKERS: 2}, also=lambda: job.sql("SELECT 1 FROM ledger.events WHERE type = 'deleted'"), **IN_STEP_6
    )
    assert {each.shard for each in job.sql("SELECT shard FROM ledger.rollouts")} == {"worker-0", "worker-1"}
    assert len(job.sql("SELECT 1 FROM ledger.calls WHERE state = 'running' AND tokens > 0")) >= 2
    resumed = job.run({WORKERS: 1})

    assert len(unbroken.learned()) == 7 * 8
    assert killed.learned() == unbroken.learned(1, 5)
    assert resumed.learned() == unbroken.learned(4, 7)
    assert resumed["published"] == unbroken["published"][3:]
    assert len({each["weights"] for each in unbroken["published"]}) == 8
    assert sorted(resumed.generated()) == sorted(set(unbroken.generated()) - killed.answered())
    for kind in ("doubled", "rewarded"):  # validation scores its two rows after step 5, and does so again in the redo
        assert len(killed[kind]) + len(resumed[kind]) == len(unbroken[kind]) + 2 * (kind == "rewarded") > 2
    assert len(killed["tallied"]) + len(resumed["tallied"]) > len(unbroken["tallied"])
    reused = [float(each) for each in re.findall(r"ledger/reused_tokens:([\d.]+)", resumed.output)]
    assert sum(reused[:4]) == sum(version >= 3 for _, version, _ in killed.answered())
    assert not job.sql("SELECT 1 FROM ledger.protection WHERE state <> 'deleted'")
    assert run_cli("verify", "killed", env={"PREFIX_LEDGER_URL": url}).returncode == 0
    print("with the plug-in:", cost(killed, resumed))


def cost(killed, resumed):
    since_the_save = sum(version >= 3 for _, version, _ in killed.generated())
    rewards = len(killed["rewarded"]) + len(resumed["rewarded"]) - 7 * 8 - 3 * 2
    return f"{repeated(killed, resumed)} tokens again, of {since_the_save} since the save, and {rewards} rewards"


def test_stock_verl_generates_everything_since_its_save_again(tmp_path, model, unbroken, unbroken_job):
    job = Job(tmp_path, model, None, STEPS)
    killed = job.killed(**IN_STEP_6)
    resumed = job.run()

    def by_sample(launch):
        return {each["sample"]: (each["ids"], each["logprobs"], each["reward"]) for each in launch.learned(1, 1)}

    assert by_sample(killed) == by_sample(unbroken)  # so slices change no token
    assert {each[:2] for each in killed.generated() if each[1] >= 3} <= {each[:2] for each in resumed.generated()}
    print("stock verl:", cost(killed, resumed))

    # The plug-in takes over from stock verl's checkpoint, in a run that knows only other weights of that step.
    job.url = unbroken_job.url
    known = {name: unbroken_job.settings[name] for name in ("+prefix_ledger.run", "+prefix_ledger.store")}
    further = job.run({**PLUG_IN, **known, "trainer.total_training_steps": 8})
    assert "holds no checkpoint global_step_7" in further.output
    assert further["published"][0] == resumed["published"][-1]
    assert [each["update"] for each in further.learned()] == [8] * 8


def test_the_redo_leaves_out_the_groups_that_were_filtered_and_the_rollouts_that_failed(tmp_path, model, url):
    filtering = {"algorithm.filter_groups.enable": True, "data.shuffle": False, "trainer.total_training_steps": 3}
    job, worthless = Job(tmp_path, model, url, filtering, rows=32), [1, 7]
    holds = [{"versions": [2], "at": 20}]
    killed = job.killed(version=2, held=4, holds=holds, worthless=worthless, failing=list(range(0, 32, 2)))
    resumed = job.run({WORKERS: 2}, worthless=worthless)

    assert 8 < len(killed.learned()) < 16
    assert not {"row1.0", "row7.0"} & {each["sample"] for each in killed.learned()}
    assert resumed.learned(1, 2) == killed.learned()
    assert {version for _, version, _ in resumed.generated()} == {2}
    assert killed.answered().isdisjoint(resumed.generated())
    assert {each["sample"] for each in killed["held"]} <= {each["sample"] for each in resumed.learned(3)}
