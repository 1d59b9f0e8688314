"""verl's asynchronous trainers go forward. An unbroken run would form other batches, so the killed one is compared."""

from collections import Counter

import pytest

from tests.support.processes import run_cli
from tests.support.verl.jobs import ACTOR, ASYNCHRONOUS, ROLLOUT, Job

pytestmark = [pytest.mark.isolated, pytest.mark.timeout(1400)]

STEPS = 10
SETTINGS = {
    "+prefix_ledger.run": "job",
    "data.shuffle": False,
    "trainer.total_training_steps": STEPS,
    "trainer.save_freq": 4,
    "trainer.v1.sampler.max_off_policy_threshold": 5,
}
WORKERS = f"{ROLLOUT}.agent.num_workers"
SLOW = ["row21.1", "row22.1"]  # step 5 draws them, and they are still under way when the job is killed in step 8
FAILING = 24
HOLDS = [
    # It is unfinished at the save, and ends only when it is too stale, counting from the step that first drew it.
    {"versions": [0, 1, 2, 3, 4], "at": 20, "samples": ["row2.1"]},
    {"versions": [4, 5, 6], "at": 20, "samples": SLOW},
    # The rows before these make exactly seven batches.
    {"versions": [4, 5, 6], "at": 20, "samples": [f"row{row}.1" for row in range(32, 48)]},
    {"versions": [7], "at": 40},
]


class Scenario:
    """A job that is killed three steps past its save, after it has dropped a stale group and a failed one."""

    def __init__(self, mode, folder, model, url, changes=()):
        self.job = Job(folder, model, url, {**SETTINGS, **ASYNCHRONOUS[mode], **dict(changes)}, rows=64)
        self.updates = 2 if mode == "separate_async" else 1  # in a step
        self.first = self.job.killed(version=7, held=4, among=SLOW, holds=HOLDS, failing=[FAILING])
        assert self.dropped() == {2, FAILING}
        for sample in SLOW:
            assert len({version for each, version, _ in self.first.answered() if each == sample}) > 1

    def steps(self, launch, first=1, last=STEPS):
        return launch.learned((first - 1) * self.updates + 1, last * self.updates)

    def dropped(self):
        rows = self.job.sql("SELECT rollout FROM ledger.events WHERE type = 'retire' AND data->>'outcome' = 'dropped'")
        return {int(each.rollout.partition(".")[0]) for each in rows}

    def check_the_end(self, history):
        """Each prompt was trained on once or dropped, apart from the four that were still queued."""
        trained = Counter(each["sample"] for each in history)
        rows = {int(sample[3:-2]) for sample in trained}
        assert trained == {f"row{row}.{session}": 1 for row in rows for session in "01"} and len(rows) == 4 * STEPS
        drawn = set(range(4 * STEPS + 4 + len(self.dropped())))
        assert rows.isdisjoint(self.dropped()) and rows | self.dropped() <= drawn
        assert run_cli("verify", "job", env={"PREFIX_LEDGER_URL": self.job.url}).returncode == 0


def weights(launch):
    return {each["version"]: each["weights"] for each in launch["published"]}


def places(tokens):
    return {(sample, place) for sample, _, place in tokens}


def test_the_redo_rebuilds_the_killed_runs_weights_and_generates_no_token_again(tmp_path, model, url):
    case = Scenario("colocate_async", tmp_path, model, url)
    first, last = case.first, case.job.run({WORKERS: 2})

    assert case.steps(last, 5, 7) == case.steps(first, 5) and len(case.steps(first, 5)) == 3 * 8
    assert [weights(last)[step] for step in range(4, 8)] == [weights(first)[step] for step in range(4, 8)]
    assert places(first.durable).isdisjoint(places(last.generated()))
    assert min(version for _, version, _ in last.generated()) == 7
    assert sum(last.metric("off_policy/evicted_samples").values()) == len(case.dropped()) - 1
    assert last.metric("ledger/drift")[7] == 0 and set(last.metric("ledger/protected").values()) == {1}
    slow = [each for each in last.learned() if each["sample"] in SLOW]
    assert [(each["drawn_in"], each["versions"][0] < 7 <= each["versions"][1]) for each in slow] == [(5, True)] * 2
    case.check_the_end([*case.steps(first, 1, 4), *last.learned()])


@pytest.mark.parametrize("mode", ASYNCHRONOUS)
def test_a_save_and_a_kill_in_mid_redo_and_a_kill_in_a_save_lose_nothing(mode, tmp_path, model, url):
    switching = {"trainer.v1.separate_async.hybrid_rollout.enable_switch": True}
    case = Scenario(mode, tmp_path, model, url)
    job, first = case.job, case.first
    second = job.killed_in(f"update {7 * case.updates}", {"trainer.save_freq": 6, WORKERS: 2, **switching})
    third = job.killed_in("save 8", switching)
    last = job.run({WORKERS: 2})

    assert case.steps(second)[:20] == case.steps(first, 5)[:20] and second.generated() == []
    assert case.steps(third, 1, 7) == case.steps(first, 7)
    assert case.steps(last, 1, 8) == case.steps(third)
    assert weights(last)[7] == weights(first)[7]
    assert places(first.durable).isdisjoint(places(third.generated()))
    assert places(first.durable | third.durable).isdisjoint(places(last.generated()))
    case.check_the_end([*case.steps(first, 1, 6), *last.learned()])


@pytest.mark.parametrize(
    ("mode", "change", "reason"),
    [
        ("separate_async", {f"{ACTOR}.entropy_coeff": 5}, "this step gave other weights"),
        ("colocate_async", {"trainer.v1.sampler.max_off_policy_threshold": 20}, "verl would no longer have the batch"),
    ],
)
def test_a_changed_job_ends_its_redo_and_trains_on_no_token_of_abandoned_weights(
    mode, change, reason, tmp_path, model, url
):
    case = Scenario(mode, tmp_path, model, url)
    first, last = case.first, case.job.run(change)

    assert reason in last.output and weights(last)[7] != weights(first)[7]
    history = [*case.steps(first, 1, 4), *last.learned()]
    lineage = set((weights(first) | weights(last)).values())
    made = [each for launch in (first, last) for each in launch["generated"] if each["weights"] in lineage]
    valid = {(each["sample"], each["place"], each["id"], each["logprob"]): each["version"] for each in made}
    for each in history:
        tokens = enumerate(zip(each["ids"], each["logprobs"], each["mask"], strict=True), each["start"])
        versions = [valid[each["sample"], place, id, logprob] for place, (id, logprob, own) in tokens if own]
        assert each["versions"] == [min(versions), max(versions)]
    assert set(Counter(each["sample"] for each in history).values()) == {1} and len(history) == 8 * STEPS
