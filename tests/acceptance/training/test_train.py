"""examples/train.py, run as a user runs it, beside the collector."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import psycopg
import pytest

from tests.support.processes import ROOT, kill_group, run, spawn, spawn_cli, wait_until

pytestmark = [pytest.mark.peers, pytest.mark.timeout(1200)]

ROLLOUTS_A_STEP = 32


class Launch:
    def __init__(self, process):
        self.process, self.lines = process, []

    def until(self, event, condition=lambda line: True):
        for text in self.process.stdout:
            self.lines.append(line := json.loads(text))
            if line.get("event") == event and condition(line):
                return line
        raise AssertionError(f"the trainer ended with {self.process.wait()} before that {event!r}: {self.lines}")

    def ends_with(self, code):
        """Its last line. The shards share its output, which therefore ends only when they do."""
        self.lines += map(json.loads, self.process.stdout)
        assert self.process.wait() == code
        return self.lines[-1]

    def events(self, event):
        return [line for line in self.lines if line.get("event") == event]


class Training:
    def __init__(self, url, folder, name):
        self.url, self.folder, self.name = url, folder, name

    @contextmanager
    def launch(self, steps, *flags, dies=()):
        script = "tests/support/jobs/doomed_trainer.py" if dies else "examples/train.py"
        options = ["--run", self.name, "--dir", self.folder, "--steps", steps, *flags]
        env = {"PREFIX_LEDGER_URL": self.url}
        with spawn(sys.executable, ROOT / script, *dies, *options, env=env, stdout=subprocess.PIPE) as process:
            yield Launch(process)

    def to_the_end(self, steps, *flags, dies=()):
        with self.launch(steps, *flags, dies=dies) as launch:
            launch.ends_with(-signal.SIGKILL if dies else 0)
        return launch

    def rows(self, query):
        with psycopg.connect(self.url) as sql:
            return sql.execute(query, [self.name]).fetchall()

    def saved_versions(self):
        paths = (self.folder / "weights" / self.name).glob("step-*")
        return sorted(int(path.stem.removeprefix("step-")) for path in paths)

    def until_a_call_is_sealed(self):
        query = "SELECT FROM ledger.calls JOIN ledger.rollouts USING (run, rollout) WHERE run = %s AND NOT complete"
        wait_until(lambda: self.rows(f"{query} AND state = 'sealed'"), interval=0.01)

    def recorded_twice(self):
        """The calls of which some token was made durable, and later generated again."""
        return self.rows("""
            SELECT rollout, call FROM ledger.events WHERE run = %s AND type IN ('cut', 'seal')
            GROUP BY rollout, call, coalesce(data ->> 'offset', data ->> 'prefix_tokens') HAVING count(*) > 1
                AND count(*) FILTER (WHERE type = 'cut' OR data ->> 'tokens' <> data ->> 'prefix_tokens') > 1
        """)

    def assert_keeps_just_the_weights_it_needs(self):
        needed = self.rows("SELECT DISTINCT weight_version FROM ledger.checkpoints WHERE run = %s AND retained")
        assert self.saved_versions() == sorted(version for (version,) in needed if version)

    def trained(self):
        """What the present weights have learned from, by the log: a restore undoes what came after its checkpoint."""
        names, at_checkpoint = [], {None: []}
        query = "SELECT type, rollout, answer FROM ledger.events WHERE run = %s ORDER BY position"
        for kind, rollout, answer in self.rows(query):
            if kind == "retire":
                names.append(rollout)
            elif kind == "prepare":
                at_checkpoint[answer["checkpoint"]] = list(names)
            elif kind == "restore":
                names = list(at_checkpoint[answer["checkpoint"]])
        return names


@pytest.fixture(scope="module")
def training(module_url, tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    with spawn_cli("gc", "--watch", "--interval", 1, "--url", module_url, stdout=subprocess.DEVNULL):
        yield lambda name: Training(module_url, folder, name)


@pytest.fixture(scope="module")
def unbroken(training):
    return training("unbroken").to_the_end(12)


def progress(line):
    return {name: line[name] for name in ("steps", "reward", "trained_sha256")}


def test_the_reward_rises(unbroken, training):
    rewards = [line["reward"] for line in unbroken.events("trained")]
    assert len(rewards) == 12
    assert rewards[-1] > rewards[0] + 0.25
    assert not any(line["calls_spanning_versions"] for line in unbroken.events("trained"))
    training("unbroken").assert_keeps_just_the_weights_it_needs()


def test_it_saves_every_few_steps_and_logs_the_timings(unbroken):
    checkpoints = unbroken.events("checkpoint")
    assert [line["step"] for line in checkpoints] == [4, 8, 12]
    for timing in ("total_save", "barrier_wait", "snapshot_commit"):
        assert any(line[f"{timing}_seconds"] > 0 for line in checkpoints)


def test_run_again_it_prints_the_same_last_line(unbroken, training):
    again = training("unbroken").to_the_end(12)
    assert again.lines[-1] == unbroken.lines[-1] == progress(unbroken.events("trained")[-1])
    assert again.events("trained") == []


def test_kills_and_preemption_change_nothing_that_is_trained(unbroken, training):
    job = training("killed")
    expected = [progress(line) for line in unbroken.events("trained")]

    with job.launch(1) as launch:  # a shard dies, and is started again
        shard = launch.until("shard_started")
        launch.until("shard_started")
        job.until_a_call_is_sealed()
        os.kill(shard["pid"], signal.SIGKILL)
        assert launch.ends_with(0) == expected[0]
    assert launch.events("shard_started")[2]["shard"] == shard["shard"]

    with job.launch(6) as launch:  # it continues past its end, and dies in mid-generation two steps past that save
        launch.until("trained", lambda line: line["steps"] == 3)
        job.until_a_call_is_sealed()
        launch.process.kill()
        launch.ends_with(-signal.SIGKILL)

    launch = job.to_the_end(6, dies=("learned", 2))  # in mid-redo, which needs no shard
    [restored] = launch.events("restored")
    assert (restored["step"], restored["went_forward"], launch.events("shard_started")) == (1, True, [])
    assert restored["tokens_kept"] > 2 * ROLLOUTS_A_STEP

    job.to_the_end(6, dies=("saved", 4))
    with job.launch(6) as launch:
        assert launch.until("restored")["step"] == 4
        job.until_a_call_is_sealed()
        kill_group(launch.process, signal.SIGTERM)
        assert launch.ends_with(128 + signal.SIGTERM) in expected[3:5]

    assert job.to_the_end(6).lines[-1] == expected[5]
    assert job.trained() == training("unbroken").trained()[: 6 * ROLLOUTS_A_STEP]
    assert job.recorded_twice() == job.rows("SELECT * FROM ledger.violations WHERE run = %s") == []
    job.assert_keeps_just_the_weights_it_needs()


def test_with_async_calls_span_weight_versions_and_each_rollout_is_trained_once(unbroken, training):
    job = training("async")
    launches = [job.to_the_end(6, "--async", dies=("learned", 2))]
    with job.launch(6, "--async") as launch:
        launch.until("checkpoint")
        job.until_a_call_is_sealed()
        kill_group(launch.process)
    launches += [launch, job.to_the_end(6, "--async")]

    assert launches[-1].lines[-1]["steps"] == 6
    assert sum(line["calls_spanning_versions"] for launch in launches for line in launch.events("trained")) > 0
    assert job.trained() == training("unbroken").trained()[: 6 * ROLLOUTS_A_STEP]
    assert len(set(job.trained())) == 6 * ROLLOUTS_A_STEP
    [(retirements,)] = job.rows("SELECT count(*) FROM ledger.events WHERE run = %s AND type = 'retire'")
    assert retirements >= 7 * ROLLOUTS_A_STEP  # the redo learned from some again
    assert job.recorded_twice() == []
    assert job.rows("SELECT * FROM ledger.violations WHERE run = %s") == []


def test_another_folder_is_refused_in_one_line(unbroken, module_url, tmp_path):
    command = (sys.executable, ROOT / "examples/train.py", "--run", "unbroken", "--dir", tmp_path)
    result = run(*command, env={"PREFIX_LEDGER_URL": module_url})
    assert result.returncode == 1
    [message] = result.stderr.splitlines()
    assert "its store cannot change" in message
