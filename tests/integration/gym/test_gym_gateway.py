"""NeMo Gym's model server, unchanged, behind `prefix-ledger serve`."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx

from tests.support.engines.stand_in_vllm import StandInVllm, greedy
from tests.support.processes import ROOT, free_port, spawn_cli, wait_until

REQUEST = {"input": [{"role": "user", "content": "hi"}], "temperature": 0, "max_output_tokens": 60}


def respond(port):
    def is_up():
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/docs")

    wait_until(is_up, timeout=300, interval=0.2)
    response = httpx.post(f"http://127.0.0.1:{port}/v1/responses", json=REQUEST, timeout=300)
    assert response.status_code == 200, response.text
    return response.json()["output"][-1]


def test_a_call_that_was_in_flight_at_a_kill_continues(url, sql, tmp_path):
    port = free_port()
    with StandInVllm() as engine, ThreadPoolExecutor() as threads:
        gym = [sys.executable, "-m", "tests.support.services.gym_model_server", port]
        job = [
            "serve",
            "--run=gym",
            f"--url={url}",
            f"--store={tmp_path}/store",
            f"--endpoint={engine.url}",
            "--",
            *gym,
        ]
        engine.hold_at = 25
        with spawn_cli(*job, cwd=ROOT):
            killed = threads.submit(respond, port)
            durable = "SELECT FROM ledger.calls WHERE tokens = 25"
            wait_until(lambda: killed.done() or sql.execute(durable).fetchall(), timeout=300)
        assert isinstance(killed.exception(), httpx.TransportError)
        wait_until(lambda: engine.held == 0)
        engine.hold_at = None
        with spawn_cli(*job, cwd=ROOT):
            output = respond(port)
        ids = greedy(output["prompt_token_ids"], 60)
        assert output["generation_token_ids"] == ids
        assert output["generation_log_probs"] == [-token / 256 for token in ids]
        assert output["content"][0]["text"] == bytes(ids).decode(errors="ignore")
        assert engine.generated == 60
