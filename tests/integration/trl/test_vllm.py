"""GRPOTrainer with a real vLLM server. It keeps its first weights, since sending new ones needs a GPU."""

import pytest

from tests.support.engines.vllm_server import Vllm
from tests.support.trl import tiny
from tests.support.trl.launches import Kill, on_a_machine_each

pytestmark = pytest.mark.isolated

SERVER = ("--logprobs-mode=processed_logprobs", "--kv-cache-memory-bytes=100000000")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    model = tiny.write_model(folder / "model", width=128)
    with Vllm(model, folder / "log", *SERVER) as vllm:
        yield vllm


def served(server, **settings):
    where = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": server.url, "model": server.model}
    return {**where, "generation_kwargs": {}, "max_completion_length": 24, "max_steps": 4, **settings}


@pytest.mark.parametrize("processes", [1, 2])
def test_a_servers_calls_continue_in_mid_call(new_job, server, processes):
    unbroken = new_job(processes=processes, **served(server)).launch()
    job = new_job(processes=processes, **served(server))
    job.launch(Kill("append", 3, 20))
    last = job.launch()

    reused, generated = last.metric("ledger/reused_tokens"), last.metric("ledger/generated_tokens")
    assert (reused[3], generated[3]) == (unbroken.metric("ledger/generated_tokens")[3], 0)
    assert last.metric("loss")[3] == pytest.approx(unbroken.metric("loss")[3], abs=1e-4)
    assert reused[4] >= 19
    assert 0 < generated[4] == last.counts["token"]
    assert reused[4] + generated[4] == last.metric("completions/mean_length")[4] * 4 * processes
    assert last.counts["sync"] == processes
    assert job.query("SELECT call FROM ledger.events WHERE run = %s AND data->>'restart' IS NOT NULL") == []


def test_a_server_at_the_first_machines_own_address_is_asked_only_from_there(new_job, server):
    job = new_job(processes=2, prepare=on_a_machine_each, **served(server, max_steps=3))
    job.launch(Kill("learn", 2))
    last = job.launch()
    assert last.log.count("only the first machine can reach vLLM") == 1
    assert (last.metric("ledger/generated_tokens")[3], last.counts["sync"]) == (0, 0)
