"""examples/plugin.py: an asynchronous trainer of two processes, killed and changed as people do."""

import json
import subprocess
import sys
from contextlib import contextmanager

import pytest

from prefix_ledger.audit.verify.verifier import verify
from tests.support.outages import IMPATIENCE, database_away
from tests.support.processes import ROOT, kill_group, spawn

STEPS, SAVE_EVERY = 24, 8
RECORDED_TWICE = """
SELECT rollout, call FROM ledger.events WHERE type IN ('cut', 'seal') AND call LIKE 'turn-%'
GROUP BY rollout, call, coalesce(data ->> 'offset', data ->> 'prefix_tokens') HAVING count(*) > 1
"""
ENDINGS = "SELECT data ->> 'weight_version' FROM ledger.events WHERE type = 'end_redo'"
# Both processes run FIRST. As a variable it is no part of the code, which must be the same in each launch.
SCRIPT = """
import os, plugin
exec(os.environ["FIRST"])
if __name__ == "__main__":
    plugin.DurableTrainer(plugin.parse()).main()
"""
# The trainer kills its whole process group inside its second save, once the older weights are gone.
DIES_IN_A_SAVE = """
stock = plugin.Trainer.save
plugin.Trainer.save = lambda self, folder: (stock(self, folder), self.step == 16 and os.killpg(0, 9))
"""


class Launch:
    def __init__(self, process):
        self.process, self.steps, self.dropped = process, {}, []

    def until(self, step=None):
        for line in map(json.loads, self.process.stdout):
            self.dropped += line.get("dropped", [])
            if "step" in line:
                self.steps[line["step"]] = line
                if line["step"] == step:
                    break
        return self


@pytest.fixture
def start(url, tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)

    @contextmanager
    def launch(*flags, first=""):
        options = ["--out", tmp_path / "toy", "--steps", STEPS, "--save-every", SAVE_EVERY, "--max-staleness", 4]
        env = {"PREFIX_LEDGER_URL": url, "PYTHONPATH": ROOT / "examples", "FIRST": first}
        with spawn(sys.executable, script, *options, *flags, env=env, stdout=subprocess.PIPE) as process:
            yield Launch(process)

    return launch


@pytest.fixture
def life(start):
    def run(*flags, killed_at=None, **more):
        with start(*flags, **more) as launch:
            launch.until(killed_at)
            if killed_at:
                kill_group(launch.process)
            launch.status = launch.until().process.wait()
        return launch

    return run


def redone(earlier, later):
    """The steps of both. The earlier launch's last may have been printed and not recorded."""
    steps = sorted(earlier.steps.keys() & later.steps.keys() - {max(earlier.steps)})
    return [step for step in steps if later.steps[step] == earlier.steps[step]]


def test_the_plug_in_is_short():
    assert len((ROOT / "examples/plugin.py").read_text().splitlines()) < 200


def test_a_redo_rebuilds_the_weights_through_a_second_kill_and_a_save(life, sql, url):
    first = life("--token-seconds", 0.1, killed_at=15)
    saved = max(step for step in first.steps if step % SAVE_EVERY == 0 and step < max(first.steps))
    second = life("--save-every", 2, killed_at=saved + 4)
    last = life()
    assert last.status == 0
    assert {*redone(first, second), *redone(first, last)} >= set(range(saved + 1, max(first.steps)))
    steps = {**first.steps, **second.steps, **last.steps}
    trained = [name for step in range(1, STEPS + 1) for name in steps[step]["batch"]]
    dropped = {*first.dropped, *second.dropped, *last.dropped}
    assert first.dropped and len(set(trained)) == len(trained)
    assert {*trained, *dropped} >= set(map(str, range(40)))
    assert sql.execute(RECORDED_TWICE).fetchall() == sql.execute(ENDINGS).fetchall() == []
    assert sql.execute("SELECT FROM ledger.events WHERE type = 'consume' AND answer ->> 'state' = 'resumed'").fetchall()
    assert verify(sql.execute("SELECT run FROM ledger.runs").fetchone()[0], url, store=True).ok


@pytest.mark.slow
def test_a_redo_starts_from_a_save_that_was_killed_before_its_commit(life, sql):
    first, last = life(first=DIES_IN_A_SAVE), life()
    assert (first.status, max(first.steps), last.status, min(last.steps)) == (-9, 16, 0, 17)
    assert sql.execute(RECORDED_TWICE).fetchall() == []


@pytest.mark.slow
@pytest.mark.parametrize("change", [("--rate", 3), ("--batch-size", 5), ("--under-way", 5), ("--max-staleness", 1)])
def test_a_redo_ends_when_the_trainer_has_changed(life, sql, change):
    first, last = life("--save-every", 99, killed_at=8), life("--steps", 8, *change)
    assert last.status == 0
    assert len(redone(first, last)) < 4
    [(version,)] = sql.execute(ENDINGS).fetchall()
    assert int(version) <= len(redone(first, last))


@pytest.mark.slow
def test_an_outage_in_a_redo_costs_only_the_protection(life, start, postgres_server, database):
    life("--save-every", 99, killed_at=20)
    with start(first=IMPATIENCE) as launch:
        launch.until(2)
        with database_away(postgres_server, database):
            launch.until()
            assert (launch.process.wait(), max(launch.steps)) == (0, STEPS)
