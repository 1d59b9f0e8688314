"""The plug-in's agent-loop worker in this process, with verl's router, reward worker and queue on a cluster."""

import asyncio
import copy
import functools
import itertools
import json
import os
from contextlib import contextmanager
from unittest.mock import patch

import ray
import transfer_queue
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from verl.experimental.reward_loop import RewardLoopManager, RewardLoopWorker
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.replica import TokenOutput
from verl.workers.rollout.router import get_router_handle

from prefix_ledger import join_async_job
from prefix_ledger.integrations.verl.slices import Playing, SlicingClient, current
from prefix_ledger.integrations.verl.worker import DurableWorker
from tests.support.services.ray_cluster import ray_cluster
from tests.support.verl import notes, own_loops, task  # noqa: F401
from tests.support.verl.jobs import ENVIRONMENT, Job, Launch
from tests.support.verl.server import Server


@contextmanager
def services(folder, model):
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", Job(folder, model, None).overrides())
    with patch.dict(os.environ, {**ENVIRONMENT, notes.FOLDER: str(folder)}), ray_cluster("--num-cpus=8") as cluster:
        ray.init(cluster.address)
        try:
            transfer_queue.init(config.transfer_queue)
            yield Services(folder, model, config)
        finally:
            transfer_queue.close()
            ray.shutdown()


class Services:
    def __init__(self, folder, model, config):
        self.config, self._notes = config, Launch(folder)
        self._server = ray.remote(Server).remote(model, config.data.max_prompt_length, config.data.max_response_length)
        self._client = LLMServerClient(config, get_router_handle(servers={"only": self._server}))
        self._rewards = RewardLoopManager(config).reward_loop_workers
        self._numbers = itertools.count()

    def launch(self, job, rows, *, slice_tokens=8, fields=(), changes=(), meanwhile=None, **plan):
        """One step on these rows, until it ends or the long samples are held. It has `outputs` and `failure` too."""
        (self._notes.folder / "plan.json").write_text(json.dumps(plan))
        launch = Launch(self._notes.folder / f"launch-{next(self._numbers)}")
        config = copy.deepcopy(self.config)
        for name, value in dict(changes).items():
            OmegaConf.update(config, name, value)
        # A reward worker for each launch would be slow to start, so the usual one stays unless its settings change.
        rewards = self._rewards if config.reward == self.config.reward else self._new_rewards(config)
        worker = DurableWorker(config, self._client, None, rewards)
        work = self._work(worker, job, slice_tokens, _prompts(rows, dict(fields)), "holds" in plan, meanwhile)
        launch.failure = asyncio.run(work)
        ray.get([self._server.abort_all_requests.remote()])
        ray.get(self._server.resume_generation.remote())
        launch.folder.mkdir()
        for kind in ("generated", "answered", "held", "rewarded", "doubled", "tallied"):
            if (file := self._notes.folder / f"{kind}.jsonl").exists():
                file.rename(launch.folder / file.name)
        keys = sorted(transfer_queue.kv_list("train")["train"])
        launch.outputs = {key: _output(key) for key in keys if "_" in key}
        transfer_queue.kv_clear(keys, "train")
        return launch

    def _new_rewards(self, config):
        return [ray.remote(RewardLoopWorker).remote(config)]

    async def _work(self, worker, job, slice_tokens, prompts, is_held, meanwhile):
        await worker.join(job.invitation, "worker-0", slice_tokens, {})
        if meanwhile:
            meanwhile()
        ended, stock = [], worker._agent_loop_postprocess

        async def counted(*args, **row):
            """The queue lists an output before it has all of it, so only this shows that a rollout has ended."""
            ended.append(await stock(*args, **row))

        worker._agent_loop_postprocess = counted
        await worker.generate([prompts], 0)
        while worker.background_tasks and not (is_held and len(self._notes["held"]) + len(ended) == 2 * len(prompts)):
            await asyncio.sleep(0.05)
        [failure] = await asyncio.gather(worker.report(), return_exceptions=True)
        await worker.leave()
        return failure if isinstance(failure, Exception) else None


class _InstantServer:
    """A call's first token says how long it is."""

    def __init__(self, prompt_tokens, end):
        self._prompt_tokens, self._end, self._requests = prompt_tokens, end, []

    async def generate(self, prompt_ids, sampling_params, **_):
        left = prompt_ids[0] + self._prompt_tokens - len(prompt_ids)
        ids = ([0] * (left - 1) + [self._end])[: sampling_params["max_tokens"]]
        self._requests.append((len(prompt_ids), len(ids)))
        return TokenOutput(token_ids=ids, stop_reason="completed")

    async def requests(self):
        taken, self._requests = self._requests, []
        return taken


@functools.cache
def _instant_server(prompt_tokens, end):
    server = ray.remote(_InstantServer).remote(prompt_tokens, end)
    return server, get_router_handle({"only": server})


async def requests_for(config, job, prompt_tokens, lengths, slice_tokens):
    """The lengths that came out, and the tokens that went in and out of each request."""
    model = omega_conf_to_dataclass(config.actor_rollout_ref.model)
    server, router = _instant_server(prompt_tokens, model.tokenizer.eos_token_id)
    limits = OmegaConf.merge(config, {"data": {"max_prompt_length": prompt_tokens, "max_response_length": 10**5}})
    limits = OmegaConf.merge(limits.actor_rollout_ref.rollout, {"max_model_len": 10**6})
    client = SlicingClient(LLMServerClient(config, router), limits, model, slice_tokens, lambda: 0)

    async def call(length, episode):
        current.set(Playing(episode, "origin"))
        return len((await client.generate("any", prompt_ids=[length] * prompt_tokens, sampling_params={})).token_ids)

    async with join_async_job(job.invitation, "worker-0") as worker:
        plays = (worker.play(str(number), functools.partial(call, length)) for number, length in enumerate(lengths))
        made = await asyncio.gather(*plays)
    return made, await server.requests.remote()


def _prompts(indices, fields):
    rows = [{**task.row(index), "uid": str(index), "index": index, **fields} for index in indices]
    columns = {name.replace("prompt", "raw_prompt"): [row[name] for row in rows] for name in rows[0]}
    return tensordict_utils.get_tensordict(columns, {"global_steps": 1})


def _output(key):
    data = transfer_queue.kv_batch_get([key], "train")
    extra = data["extra_fields"][0]
    tensors = ("prompts", "responses", "rm_scores", "rollout_log_probs", "routed_experts")
    return {
        **{name: data[name][0].tolist() for name in tensors if name in data},
        **{name: extra.get(name) for name in ("reward_extra_info", "tool_rewards", "spec_num_draft_tokens")},
    }
