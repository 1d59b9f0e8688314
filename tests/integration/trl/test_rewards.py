"""Which reward functions a redo calls again."""

import os
import time
from pathlib import Path

import pytest

from prefix_ledger.layer.identity import of_function
from tests.support.trl import tiny
from tests.support.trl.launches import Kill

pytestmark = pytest.mark.isolated

SHORT = {"max_steps": 3, "save_steps": 10, "max_completion_length": 12}
SECONDS = 1.05
TABLE = {"sign": 1}


def slow_judge(completion_ids, **_):
    """What it reads from the environment stands for a remote judge's mood, which nothing in the process shows."""
    tiny.note("slow")
    time.sleep(SECONDS)
    is_down = tiny.unseen("JUDGE") == "down"
    return [None if is_down and row == 0 else len(set(ids)) * TABLE["sign"] for row, ids in enumerate(completion_ids)]


class Baseline:
    __name__ = "baseline"

    def __init__(self):
        self.seen = set()

    def __call__(self, completion_ids, **_):
        tiny.note("stateful")
        time.sleep(SECONDS)
        rewards = [len(set(ids) - self.seen) for ids in completion_ids]
        self.seen.update(*completion_ids)
        return rewards


def test_only_a_slow_function_without_a_state_is_spared(new_job):
    options = {**SHORT, "extras": {"reward_funcs": [slow_judge, Baseline(), tiny.variety]}}
    unbroken, job = new_job(**options).launch(), new_job(**options)
    job.launch(Kill("learn", 2))
    last = job.launch()
    assert last.weights == unbroken.weights
    assert [last.counts[kind] for kind in ("slow", "stateful", "reward", "token")] == [0, 3, 3, 0]


def test_a_judge_that_was_down_is_asked_again_and_so_is_one_that_the_user_says_has_changed(new_job):
    job = new_job(**SHORT, extras={"reward_funcs": [slow_judge]})
    job.launch(Kill("learn", 1), environment={"JUDGE": "down"})
    again = job.launch(Kill("learn", 1))
    assert (again.counts["slow"], "this step gave other weights" in again.log) == (2, True)
    assert job.launch(Kill("learn", 1), durable={"fingerprint": "another judge"}).counts["slow"] == 2


def by_the_rubric(completion_ids, **_):
    folder = Path(os.environ["RUBRICS"])
    with open(folder / "judge.log", "a") as log:
        log.write("asked\n")
    time.sleep(SECONDS)
    scale = int((folder / "rubric.txt").read_text()) * int(os.environ["SCALE"])
    return [len(set(ids)) * scale for ids in completion_ids]


@pytest.mark.parametrize("extras", [{}, {"environment_factory": tiny.Tally}], ids=["alone", "with an environment"])
def test_a_slow_function_is_called_again_for_a_file_or_a_variable_that_it_reads(new_job, tmp_path, extras):
    job = new_job(**SHORT, chat=True, extras={"reward_funcs": [by_the_rubric], **extras})

    def times_asked(rubric, scale):
        (tmp_path / "rubric.txt").write_text(rubric)
        (tmp_path / "judge.log").write_text("")
        job.launch(Kill("learn", 0), environment={"RUBRICS": str(tmp_path), "SCALE": scale})
        return len((tmp_path / "judge.log").read_text().split())

    assert [times_asked(*each) for each in ("11", "11", "21", "13")] == [1, 0, 1, 1]


@pytest.mark.parametrize("change", ["a global", "a helper's module"])
def test_a_functions_identity_has_what_it_names(monkeypatch, change):
    def reward(**_):
        return slow_judge, tiny.PROMPTS

    before = of_function(reward)
    assert of_function(reward) == before
    monkeypatch.setitem(TABLE, "sign", -1) if change == "a global" else monkeypatch.setattr(tiny, "PROMPTS", [])
    assert of_function(reward) != before
