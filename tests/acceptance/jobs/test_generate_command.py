"""`prefix-ledger generate` as real processes, under real signals."""

import json
import os
import signal
import subprocess

import pytest

from prefix_ledger.jobs.generate import pipeline
from prefix_ledger.jobs.generate.lifecycle import generate
from prefix_ledger.jobs.generate.meter import METER_VARIABLE, Meter
from prefix_ledger.jobs.generate.settings import Job
from tests.support.jobs.generate_jobs import expected_results, read_results, write_prompts
from tests.support.processes import kill_group, spawn_cli, wait_until

COUNT = 10
EXPECTED = expected_results(COUNT, max_tokens=64)
TOKENS = sum(len(result["token_ids"]) for result in EXPECTED)


@pytest.fixture
def meter(tmp_path):
    """It holds the engines still wherever a test wants them."""
    return Meter(tmp_path)


@pytest.fixture
def start(tmp_path, tcp_url):
    prompts = write_prompts(tmp_path / "prompts.jsonl", COUNT)
    arguments = [
        "generate",
        prompts,
        "-o",
        tmp_path / "out.jsonl",
        "--model",
        "synthetic",
        "--max-tokens",
        64,
        "--json",
    ]
    options = {"env": {METER_VARIABLE: tmp_path}, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return lambda *more: spawn_cli(*arguments, "--url", tcp_url, *more, **options)


def value(sql, query):
    return (sql.execute(query).fetchone() or [None])[0]


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return bool(state.strip()) and not state.strip().startswith("Z")


@pytest.mark.slow
def test_sigterm_and_ctrl_c_lose_no_token(start, meter, tmp_path):
    for limit, shards, number in [(100, 2, signal.SIGTERM), (300, 1, signal.SIGINT)]:
        meter.allow(limit)
        with start("--shards", shards, "--checkpoint-every", 3600) as job:
            wait_until(lambda: meter.at_limit)
            kill_group(job, number)
            stdout, stderr = job.communicate(timeout=120)
        assert (job.returncode, json.loads(stdout)["state"]) == (128 + number, "stopped"), stderr
        assert "Traceback" not in stderr
    meter.allow(None)
    with start() as job:
        assert job.wait(120) == 0
    assert read_results(tmp_path / "out.jsonl") == EXPECTED
    assert meter.generated == TOKENS


def test_shards_die_with_their_parent_and_a_second_job_fences_a_frozen_first(
    start, meter, sql, tmp_path, postgres_server
):
    def saved_in(launch):
        return value(sql, f"SELECT count(*) FROM ledger.checkpoints WHERE launch = {launch} AND head")

    meter.allow(100)
    with start("--checkpoint-every", 0.1) as job:
        wait_until(lambda: meter.at_limit and saved_in(1))
        shard = value(sql, "SELECT pid FROM ledger.shards")
        assert postgres_server.password not in subprocess.check_output(
            ["ps", "-ww", "-p", str(shard), "-o", "args"], text=True
        )
        job.kill()
        wait_until(lambda: not is_alive(shard))

    meter.allow(TOKENS - 60)
    with start("--checkpoint-every", 0.1) as first:
        wait_until(lambda: meter.at_limit and saved_in(2))
        kill_group(first, signal.SIGSTOP)
        meter.allow(None)
        with start() as second:
            assert second.wait(120) == 0
        kill_group(first, signal.SIGCONT)
        _, stderr = first.communicate(timeout=120)
    assert (first.returncode, "another process has taken over" in stderr) == (1, True), stderr
    assert read_results(tmp_path / "out.jsonl") == EXPECTED


def test_a_frozen_shard_is_replaced(meter, sql, url, tmp_path, monkeypatch):
    monkeypatch.setenv(METER_VARIABLE, str(tmp_path))
    meter.allow(100)
    frozen = []

    def freeze_once(status):
        if meter.at_limit and not frozen and value(sql, "SELECT open_checkpoint FROM ledger.runs") is None:
            frozen.append(value(sql, "SELECT pid FROM ledger.shards"))
            os.kill(frozen[0], signal.SIGSTOP)
            monkeypatch.setattr(pipeline, "CHECKPOINT_SECONDS", 0.2)
            meter.allow(None)

    def be_patient_again(text):
        monkeypatch.setattr(pipeline, "CHECKPOINT_SECONDS", 180)

    prompts, out = write_prompts(tmp_path / "p.jsonl", COUNT), tmp_path / "out.jsonl"
    job = Job(prompts, out, "synthetic", max_tokens=64, checkpoint_every=0.5)
    outcome = generate(job, url, progress=freeze_once, note=be_patient_again)
    assert (outcome.shard_restarts, is_alive(frozen[0])) == (1, False)
    assert read_results(out) == EXPECTED
