"""`generate` on a server: its settings, one refused row, and a server that is away."""

import json
from dataclasses import replace

import pytest

from prefix_ledger import errors
from prefix_ledger.jobs.generate.lifecycle import generate
from prefix_ledger.jobs.generate.settings import Job
from tests.support.engines.stand_in_servers import SglangStandIn
from tests.support.jobs.generate_jobs import ThreadPool, read_lines, write_prompts

pytestmark = pytest.mark.peers


@pytest.fixture
def server(tmp_path):
    with SglangStandIn(tmp_path) as server:
        yield server


@pytest.fixture
def job(server, tmp_path):
    prompts, out = write_prompts(tmp_path / "p.jsonl", 2), tmp_path / "out.jsonl"
    return Job(prompts, out, server.model, store=str(tmp_path / "s"), endpoint=server.url, concurrency=1, max_tokens=9)


def run(job, url, **options):
    return generate(job, url, pool=ThreadPool(url), **options)


def test_settings_reach_the_server_and_a_call_with_a_schema_is_never_continued(job, server, url):
    server.faults.append(("abort", 1))
    run(replace(job, top_p=0.5, top_k=7, min_p=0.1, json_schema={"type": "object"}), url)
    broken, again, _ = map(server.read, server.requests)
    assert broken == again
    assert {"top_p": 0.5, "top_k": 7, "min_p": 0.1}.items() <= again[2].items()
    assert json.loads(again[2]["json_schema"]) == {"type": "object"}


def test_a_refused_row_fails_alone_but_a_wrong_key_stops_the_job(job, server, url):
    server.faults.append(401)
    with pytest.raises(errors.UsageError, match="HTTP 401"):
        run(job, url)
    server.faults.append(400)
    assert run(job, url).failed == 1
    refused, sound = read_lines(job.out)
    assert (refused["id"], "HTTP 400" in refused["error"], sound["error"]) == ("q0", True, "")


def test_a_server_is_waited_for_by_the_clock_and_the_progress_says_so(job, server, url, monkeypatch):
    monkeypatch.setattr("prefix_ledger.engines.servers.connection._LONGEST_PAUSE", 0.02)
    server.faults.append(503)
    with pytest.raises(errors.EngineUnreachable):
        run(replace(job, server_wait=0), url)
    server.faults.extend([503] * 10_000)
    notes = []

    def come_back(status):
        if "waiting for the server" in status.detail and len(server.requests) > 20:  # more than an engine's retries
            server.faults.clear()

    assert run(job, url, note=notes.append, progress=come_back).state == "finished"
    assert notes[-1] == "The server does not answer (HTTP 503). Waiting for it for up to 600 s (--server-wait)"


@pytest.mark.parametrize("can_score", [True, False])
def test_a_job_continues_only_on_the_weights_that_it_began_on(job, server, url, can_score):
    def change(step):
        server.weights, server.card["revision"] = (step, 0) if can_score else (None, step)
        server.card["created"] = len(server.requests)

    change(0)
    server.faults.append(401)
    with pytest.raises(errors.UsageError, match="HTTP 401"):
        run(job, url)
    change(1)
    with pytest.raises(errors.UsageError, match="other weights"):
        run(job, url)
    change(0)
    assert run(job, url).state == "finished"
