"""Prints what it costs `separate_async` to get back to where it was killed, with the plug-in and without.

make test-verl VERL_TESTS=tests/integration/verl/measure_recovery.py ARGS=-s
"""

import pytest

from tests.support.verl.jobs import ASYNCHRONOUS, Job

pytestmark = [pytest.mark.isolated, pytest.mark.timeout(1400)]

SAVED, KILLED = 5, 9
SETTINGS = {**ASYNCHRONOUS["separate_async"], "trainer.save_freq": SAVED, "trainer.total_training_steps": 20}
JOBS = {
    "waits on generation": {"token_seconds": 0.25, "update_seconds": 0.5},
    "is always busy": {"token_seconds": 0.01, "update_seconds": 3},
}


def until_the_crash_point(job, plan):
    with job.started(**plan) as (launch, driver):
        job.wait_until(launch, driver, lambda: any(each["version"] == KILLED for each in launch["clock"]))
    return launch


@pytest.mark.parametrize("kind", JOBS)
def test_the_way_back_to_the_crash_point(kind, tmp_path_factory, model, url):
    seconds, tokens = {}, {}
    for name, ledger in {"stock verl": None, "the plug-in": url}.items():
        job = Job(tmp_path_factory.mktemp("job"), model, ledger, SETTINGS, rows=128)
        _, resumed = (until_the_crash_point(job, JOBS[kind]) for _ in range(2))
        clock = {each["version"]: each["seconds"] for each in resumed["clock"]}
        seconds[name] = clock[KILLED] - clock[SAVED]
        tokens[name], rewards = len(resumed.generated()), len(resumed["rewarded"])
        print(f"\nA trainer that {kind}, {name}: {seconds[name]:.1f} s, {tokens[name]} tokens, {rewards} rewards")
    print(f"The plug-in takes {seconds['the plug-in'] / seconds['stock verl']:.2f} of the time")
    assert tokens["the plug-in"] < tokens["stock verl"]
