"""Both of TRL's trainers with a real vLLM server. It keeps its first weights, since sending new ones needs a GPU."""

import asyncio
import json
import os
import queue
import signal
import threading
from types import SimpleNamespace

import pytest
import trl
from accelerate import PartialState
from datasets import Dataset
from transformers import AutoTokenizer

from prefix_ledger import AsyncCall, AsyncLedger
from prefix_ledger.integrations import trl as plug_in
from tests.support.engines.vllm_server import Vllm
from tests.support.trl import tiny
from tests.support.trl.launches import FORKS, PATIENCE, Kill

pytestmark = pytest.mark.isolated


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    model = tiny.write_model(folder / "model", width=128)
    with Vllm(model, folder / "log", "--logprobs-mode=processed_logprobs", "--kv-cache-memory-bytes=100000000") as vllm:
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


def _run_loop(job, server_url, version, first, groups, appends):
    """As TRL's worker runs it. It is killed when so many groups are out, and so many appends have followed."""
    os.environ.update(PREFIX_LEDGER_URL=job.url, TINY_NOTES=str(job.folder))
    PartialState(cpu=True)
    tokenizer, samples, seen = AutoTokenizer.from_pretrained(job.model), queue.Queue(), []
    settings = {"num_generations": 2, "max_completion_length": 24, "max_concurrent_rollouts": 2, "bf16": False}
    config = trl.AsyncGRPOConfig(str(job.folder / "out"), vllm_server_base_url=server_url, use_cpu=True, **settings)
    plug_in.DurableRolloutLoop.store = job.folder / "store"
    loop = plug_in.DurableRolloutLoop(
        config=config,
        model_name=job.model,
        dataset=Dataset.from_dict({"prompt": [[{"role": "user", "content": prompt}] for prompt in tiny.PROMPTS]}),
        reward_funcs=[tiny.variety],
        processing_class=tokenizer,
        eos_token_ids=[tokenizer.eos_token_id],
        rollout_buffer=samples,
        model_version_value=SimpleNamespace(value=version),
        token_allowance=SimpleNamespace(value=2**62),
        heartbeat_value=SimpleNamespace(value=0),
        failed_event=threading.Event(),
        exception_info_queue=queue.Queue(),
        metrics_queue=queue.Queue(),
        dataset_start_index=first,
    )
    shards, join, append = [], AsyncLedger.join, AsyncCall.append

    async def joined(*args, **options):
        shards.append(await join(*args, **options))
        return shards[-1]

    def appended(call, *args, **options):
        append(call, *args, **options)
        if samples.qsize() >= 2 * groups:
            seen.append(call)
        if len(seen) == appends:
            out = [
                (
                    first + s.group_id,
                    s.input_ids.tolist(),
                    s.advantage,
                    s.model_version,
                    s.sampler_ids[-1].tolist(),
                )
                for s in samples.queue
            ]
            underway = [call.rollout.name, call.ids]
            (job.folder / "seen").write_text(json.dumps([sorted(out), underway]))
            asyncio.ensure_future(shards[0].flush()).add_done_callback(lambda _: os.kill(os.getpid(), signal.SIGKILL))

    AsyncLedger.join, AsyncCall.append = joined, appended
    loop._run()


def killed_loop(job, server, *, version=1, first=0, groups=3):
    """The samples that it put out, and the name and the tokens of a rollout that was under way."""
    process = FORKS.Process(target=_run_loop, args=(job, server.url, version, first, groups, 5))
    process.start()
    process.join(PATIENCE)
    process.kill()
    assert process.exitcode == -signal.SIGKILL
    return json.loads((job.folder / "seen").read_text())


def test_the_async_loop_keeps_rollouts_rewards_and_prefixes(new_job, server):
    job = new_job(model=server.model)
    before, (name, prefix) = killed_loop(job, server)
    after, _ = killed_loop(job, server, groups=6)
    assert all(sample in after for sample in before)
    assert any(f"{group}." in name and str(prefix)[1:-1] in str(ids) for group, ids, *_ in after)
    assert all(sum(token >= 0 for token in sample[4]) >= 8 for sample in after)
    begins = "SELECT rollout FROM ledger.events WHERE run = %s AND type = 'begin' AND call = 'turn-0'"
    assert len(job.query(begins)) == len(set(job.query(begins)))
    assert len((job.folder / "reward").read_text()) <= len(after) // 2 + 1


def test_the_async_loop_drops_what_lost_weights_made_and_follows_saves(new_job, server):
    job = new_job(model=server.model)
    old, _ = killed_loop(job, server)
    save = job.folder / "out/checkpoint-1"
    save.mkdir(parents=True)
    (save / "rollout_state.json").write_text(json.dumps({"prompt_index": 1, "model_version": 1}))
    (save / "trainer_state.json").write_text("{}")
    lost, _ = killed_loop(job, server, version=2, groups=7)
    assert job.query("SELECT rollout FROM ledger.rollouts WHERE run = %s AND rollout LIKE '0.%%'") == []

    resumed, _ = killed_loop(job, server, version=2, first=1, groups=6)
    assert all(sample in resumed for sample in old if sample[0] >= 1)
    begins = "SELECT count(*) FROM ledger.events WHERE run = %s AND type = 'begin' AND call = 'turn-0' AND rollout = "
    assert job.query(begins + "'2.0'") == [(1,)]
    assert {sample[3] for sample in lost if sample[0] == 5} == {2}
    assert job.query(begins + "'5.0'") == [(2,)]
