"""A stand-in for vLLM: a Ray actor that serves the model with transformers, and answers as verl's vLLM server does.

A token's draw depends on the weights, the context and the sample alone, so two runs can be compared token for token.
"""

import asyncio
import math
import time
import zlib

import numpy as np
import ray
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry
from verl.workers.rollout import base
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry, TokenOutput

from tests.support.verl import notes, task
from tests.support.verl.learner import weights_digest


def experts_for(context):
    """Two layers of two experts, for each token that the model has read. It never reads the last one."""
    return np.array([[[place, token], [token, place]] for place, token in enumerate(context[:-1])], np.uint8)


class Server:
    def __init__(self, folder, prompt_length, response_length):
        self._model = AutoModelForCausalLM.from_pretrained(folder)
        self._tokenizer = AutoTokenizer.from_pretrained(folder)
        self._lengths = prompt_length, response_length
        self._version, self._aborts, self._rejects = 0, 0, False
        self._open = asyncio.Event()
        self._open.set()

    async def load(self, weights, version):
        self._model.load_state_dict(weights)
        self._version = version
        notes.note("published", version=version, weights=weights_digest(self._model))
        notes.note("clock", version=version, seconds=time.monotonic())

    async def sleep(self):
        pass

    release_kv_cache = resume_kv_cache = sleep

    async def abort_all_requests(self, reject_request=False):
        self._aborts, self._rejects = self._aborts + 1, reject_request
        self._open.clear()

    async def resume_generation(self):
        self._rejects = False
        self._open.set()

    async def generate(self, prompt_ids, sampling_params, request_id, **_):
        if self._rejects:
            return TokenOutput(token_ids=[], stop_reason="aborted")
        await self._open.wait()
        default = min(self._lengths[1], sum(self._lengths) - len(prompt_ids))
        stops = [self._tokenizer.eos_token_id, *sampling_params.get("stop_token_ids", [])]
        aborts, version, weights = self._aborts, self._version, weights_digest(self._model)
        plan = notes.plan()
        holds = [each for each in plan.get("holds", []) if version in each["versions"]]
        limits = [each["at"] for each in holds if request_id.endswith(tuple(each.get("samples", [".1"])))]
        if len(prompt_ids) > plan.get("longest_input", math.inf):
            raise ValueError("the input is too long")
        ids, logprobs = [], []
        while len(ids) < sampling_params.get("max_tokens", default) and not (ids and ids[-1] in stops):
            context = prompt_ids + ids
            if limits and len(context) >= min(limits):
                notes.note("held", sample=request_id, version=version)
                while aborts == self._aborts:
                    await asyncio.sleep(0.05)
            if aborts != self._aborts:
                break
            token, logprob = self._draw(context, request_id)
            ids.append(token)
            logprobs.append(logprob)
            made = {"version": version, "weights": weights, "id": token, "logprob": logprob}
            notes.note("generated", sample=request_id, place=len(context), **made)
            await asyncio.sleep(plan.get("token_seconds", 0))
        notes.note("answered", sample=request_id, version=version, prompt_tokens=len(prompt_ids), tokens=len(ids))
        speculation = {"spec_num_draft_tokens": 2 * len(ids), "spec_num_accepted_tokens": 1, "spec_num_verify_steps": 1}
        return TokenOutput(
            token_ids=ids,
            routed_experts=experts_for(prompt_ids + ids) if plan.get("experts") else None,
            log_probs=logprobs if sampling_params.get("logprobs") else None,
            stop_reason="completed" if aborts == self._aborts else "aborted",
            extra_fields={"global_steps": version, **(speculation if plan.get("speculates") else {})},
        )

    @torch.no_grad()
    def _draw(self, context, sample):
        logits = self._model(torch.tensor([context])).logits[0, -1]
        table = (logits + task.habits(self._tokenizer, context, sample)).log_softmax(-1)
        generator = torch.Generator().manual_seed(zlib.crc32(f"{sample} {len(context)}".encode()))
        token = torch.multinomial(table.exp(), 1, generator=generator).item()
        return token, table[token].item()


class Replica(RolloutReplica):
    async def launch_servers(self):
        actor = ray.remote(Server).options(name=f"server-{self.rollout_mode.value}", num_cpus=0)
        self._server_handle = actor.remote(
            self.model_config.path, self.config.prompt_length, self.config.response_length
        )
        self._server_address, self.servers = self.rollout_mode.value, [self._server_handle]
        await self._server_handle.sleep.remote()


class Adapter(base.BaseRollout):
    """It carries weights from one of verl's workers to its server."""

    async def resume(self, tags):
        pass

    async def release(self):
        pass

    async def update_weights(self, weights, global_steps=None, **_):
        server = ray.get_actor("server-hybrid" if self.device_mesh else "server-standalone")
        await server.load.remote(dict(weights) if self.device_mesh else await weights, global_steps)


@CheckpointEngineRegistry.register("file")
class FileTransfer(CheckpointEngine):
    """A stand-in for NCCL, between the trainer and a server of its own."""

    def __init__(self, **_):
        pass

    def prepare(self):
        return {}

    @classmethod
    def build_topology(cls, *_):
        return {}, {}

    def init_process_group(self):
        pass

    finalize = init_process_group

    async def send_weights(self, weights, global_steps=None):
        torch.save(dict(weights), notes.path("sending"))
        notes.path("sending").rename(notes.path(f"weights-{global_steps}"))

    async def receive_weights(self, global_steps=None):
        while not notes.path(f"weights-{global_steps}").exists():
            await asyncio.sleep(0.02)
        return torch.load(notes.path(f"weights-{global_steps}"))


RolloutReplicaRegistry.register("stand_in", lambda: Replica)
base._ROLLOUT_REGISTRY["stand_in", "async"] = f"{__name__}.Adapter"
