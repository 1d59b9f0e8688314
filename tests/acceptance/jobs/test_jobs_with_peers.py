"""`generate` and the drill on a real model, a real server and a real object store."""

import json
import subprocess
from dataclasses import replace

import pytest

from prefix_ledger.jobs.generate.lifecycle import generate
from prefix_ledger.jobs.generate.meter import METER_VARIABLE, Meter
from prefix_ledger.jobs.generate.settings import Job
from tests.support.engines.llama_server import LlamaServer
from tests.support.engines.stand_in_servers import SglangStandIn
from tests.support.jobs.generate_jobs import ThreadPool, read_lines, write_prompts
from tests.support.processes import ROOT, spawn_cli, wait_until
from tests.support.services.seaweed import Seaweed

pytestmark = pytest.mark.peers

GPT2 = "distilbert/distilgpt2"
PROMPTS = ROOT / "examples" / "prompts.jsonl"


@pytest.mark.timeout(1200)
def test_the_drill_passes_on_distilgpt2(cli):
    done = cli("drill", "--model", GPT2, "--prompts", PROMPTS, timeout=1100)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "PASSED" in done.stdout


def test_greedy_generate_gives_the_ids_of_transformers_own(url, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    job = Job(PROMPTS, tmp_path / "out.jsonl", GPT2, max_tokens=8, temperature=0)
    generate(job, url, pool=ThreadPool(url))
    tokenizer, network = AutoTokenizer.from_pretrained(GPT2), AutoModelForCausalLM.from_pretrained(GPT2)
    for given, result in zip(read_lines(PROMPTS), read_lines(job.out), strict=True):
        prompt = tokenizer(given["prompt"], return_tensors="pt")
        own = network.generate(**prompt, do_sample=False, max_new_tokens=8)[0, prompt["input_ids"].shape[1] :].tolist()
        assert (result["id"], result["token_ids"], result["text"]) == (given["id"], own, tokenizer.decode(own))


def test_a_killed_job_continues_its_prefixes_on_llama_server(cli, url, sql, tmp_path):
    prompts, meter = write_prompts(tmp_path / "p.jsonl", 2), Meter(tmp_path)
    with LlamaServer(tmp_path) as server:
        job = Job(prompts, tmp_path / "out.jsonl", server.model, endpoint=server.url, max_tokens=200, temperature=0)
        generate(replace(job, out=tmp_path / "unbroken.jsonl"), url, pool=ThreadPool(url))
        command = ["generate", prompts, "-o", job.out, "--model", job.model, "--endpoint", job.endpoint]
        command += ["--max-tokens", 200, "--temperature", 0, "--checkpoint-every", 0.1]
        meter.allow(1)
        with spawn_cli(*command, "--url", url, env={METER_VARIABLE: tmp_path}):
            query = "SELECT 1 FROM ledger.protection, ledger.fragments AS f WHERE reason = 'prefix' AND f.calls > 0"
            wait_until(lambda: sql.execute(query).fetchone())
            head = sql.execute("SELECT max(checkpoint) FROM ledger.checkpoints WHERE retained").fetchone()[0]
            wait_until(lambda: sql.execute("SELECT 1 FROM ledger.runs WHERE head > %s", [head]).fetchone())
        done = cli(*command)
    assert done.returncode == 0, done.stderr
    unbroken, resumed = read_lines(tmp_path / "unbroken.jsonl"), read_lines(job.out)
    assert [each["token_ids"] for each in resumed] == [each["token_ids"] for each in unbroken]
    recovered, restarted = sql.execute("SELECT tokens_recovered, calls_restarted FROM ledger.recoveries").fetchone()
    assert (recovered > 0, restarted) == (True, 0)


def test_the_drill_passes_on_a_server(cli, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")  # it is slow to import
    with SglangStandIn(tmp_path, pace=0.3) as server:
        prompts = write_prompts(tmp_path / "p.jsonl", 6)
        command = ["drill", "--model", server.model, "--endpoint", server.url, "--prompts", prompts]
        done = cli(*command, env={"PYTHONPATH": tmp_path}, timeout=500)
    assert (done.returncode, "PASSED" in done.stdout) == (0, True), done.stdout + done.stderr


def test_the_drill_passes_on_seaweedfs_restarted_in_mid_run(url, sql, tmp_path):
    command = ["drill", "--prompts", write_prompts(tmp_path / "p.jsonl", 3), "--max-tokens", 64, "--json", "--url", url]
    with (
        Seaweed(tmp_path / "seaweed") as server,
        spawn_cli(*command, "--store", f"{server.url}/drills", env=server.env, stdout=subprocess.PIPE) as drill,
    ):
        wait_until(lambda: sql.execute("SELECT 1 FROM ledger.events WHERE type = 'consume'").fetchone(), timeout=300)
        server.kill()
        assert sql.execute("SELECT count(*) FROM ledger.runs WHERE NOT finished").fetchone() == (1,)
        server.start()
        report = json.loads(drill.communicate(timeout=500)[0])
        left = server.client().list_objects_v2(Bucket="ledger", Prefix="drills/")["Contents"]
    assert (drill.returncode, report["failures"]) == (0, [])
    assert {each["Key"].split("/")[1] for each in left} == {report["run"], report["reference_run"]}  # their marks
    assert not [each for each in left if "/.packs/" in each["Key"]]
