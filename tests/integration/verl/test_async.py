"""verl's asynchronous trainers through two kills: one after weights that are then abandoned, and one before any."""

from collections import Counter

import pytest

from tests.support.verl.jobs import ROLLOUT, Job

pytestmark = [pytest.mark.isolated, pytest.mark.timeout(1400)]

SETTINGS = {
    "data.shuffle": False,
    "trainer.total_training_steps": 7,
    "trainer.save_freq": 2,
    "trainer.v1.sampler.max_off_policy_threshold": 5,
}
MODES = {
    "colocate_async": {},
    "separate_async": {
        "trainer.v1.separate_async.parameter_sync_step": 2,
        "algorithm.rollout_correction.bypass_mode": True,
        f"{ROLLOUT}.nnodes": 1,
        f"{ROLLOUT}.checkpoint_engine.backend": "file",
        f"{ROLLOUT}.checkpoint_engine.custom_backend_module": "tests.support.verl.server",
    },
}
SLOW = ["row0.1", "row1.1", "row2.1"]
WORKERS = f"{ROLLOUT}.agent.num_workers"


@pytest.mark.parametrize("mode", MODES)
def test_unfinished_groups_continue_and_are_trained_on_once(mode, tmp_path, model, url):
    job = Job(tmp_path, model, url, {**SETTINGS, **MODES[mode], "trainer.v1.trainer_mode": mode}, rows=64)
    # Three groups are unfinished at the save of step 2, and go on with the weights of step 3.
    holds = [{"versions": [0, 1, 2], "at": 20, "samples": SLOW}, {"versions": [3], "at": 40}]
    first = job.killed({WORKERS: 2}, version=3, held=3, among=SLOW, holds=holds)
    second = job.killed(version=2, held=3, among=SLOW, holds=[{"versions": [2], "at": 32}])
    # One of them ends only when it is too stale, counting from the step that first drew it.
    last = job.run({WORKERS: 2}, holds=[{"versions": [2, 3, 4], "at": 32, "samples": ["row2.1"]}])

    updates_in_a_step = 2 if mode == "separate_async" else 1
    history = [*first.learned(1, 2 * updates_in_a_step), *last.learned()]
    trained = Counter(each["sample"] for each in history)
    assert len(trained) == trained.total() == 7 * 8
    assert all(f"{sample[:-1]}{session}" in trained for sample in trained for session in "01")
    assert {"row0.1", "row1.1"} <= set(trained) and "row2.1" not in trained
    dropped = job.sql("SELECT rollout FROM ledger.events WHERE type = 'retire' AND data->>'outcome' = 'dropped'")
    assert sorted(each.rollout for each in dropped) == ["2.0", "2.1"]

    def places(tokens):
        return {(sample, place) for sample, _, place in tokens}

    saved = places(each for each in first.answered() if each[1] < 2 and each[0].startswith(("row0.", "row1.", "row2.")))
    assert {("row0.0", 6), ("row0.1", 19)} <= saved
    assert saved.isdisjoint(places(second.generated()))
    assert (saved | places(second.answered())).isdisjoint(places(last.generated()))
    assert ("row0.1", 27) in places(second.answered())

    lineage = {each["weights"] for each in [*first["published"], *last["published"]] if each["version"] <= 2}
    lineage.update(each["weights"] for each in last["published"])
    made = [each for launch in (first, second, last) for each in launch["generated"]]
    assert any(each["sample"] == "row0.1" and each["weights"] not in lineage for each in made)
    valid = {(e["sample"], e["place"], e["id"], e["logprob"]): e["version"] for e in made if e["weights"] in lineage}
    for each in history:
        tokens = enumerate(zip(each["ids"], each["logprobs"], each["mask"], strict=True), each["start"])
        versions = [valid[each["sample"], place, id, logprob] for place, (id, logprob, own) in tokens if own]
        assert each["versions"] == [min(versions), max(versions)]
