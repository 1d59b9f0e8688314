"""GRPOTrainer with a real vLLM server. It keeps its first weights, since sending new ones needs a GPU."""

import os

import pytest
from peft import LoraConfig

from tests.support.trl import servers, tiny
from tests.support.trl.launches import Kill, on_a_machine_each

pytestmark = pytest.mark.isolated


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    model = tiny.write_model(folder / "model", width=128)
    with servers.plain(model, folder) as vllm:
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


if os.environ.get("SOAK"):  # each starts a server of its own

    def test_each_step_samples_from_the_adapter_that_trl_has_just_sent(new_job, tmp_path):
        """The base model's log-probabilities would be far off."""
        model, lora = tiny.write_model(tmp_path / "model", width=128), LoraConfig(target_modules=["q_proj", "v_proj"])
        with servers.with_adapters(model, tmp_path) as server:
            job = new_job(**served(server, learning_rate=0.1, sends_adapters=True, extras={"peft_config": lora}))
            job.launch(Kill("append", 3, 20))
            last = job.launch()
        assert last.metric("ledger/reused_tokens")[4] >= 19
        assert max(last.metric("sampling/sampling_logp_difference/mean").values()) < 0.1

    def test_candidate_sets_are_kept_with_the_tokens_of_an_unfinished_call(new_job, tmp_path):
        model = tiny.write_model(tmp_path / "model", width=128)
        with servers.with_candidate_sets(model, tmp_path) as server:
            job = new_job(
                **served(server, top_k=4, max_steps=1, max_completion_length=4, per_device_train_batch_size=2)
            )
            job.launch(Kill("append", 0, 4))
            last = job.launch()
        assert last.metric("ledger/reused_tokens")[1] >= 3 <= last.metric("ledger/generated_tokens")[1]
        # The two agree only if the trainer normalizes over the very sets that the server drew from.
        assert last.metric("sampling/sampling_logp_difference/max")[1] < 1e-3
