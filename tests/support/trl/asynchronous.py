"""The tiny job on the real AsyncGRPOTrainer, which writes down what each step learned from and the weights it gave."""

import asyncio
import json
import os
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import AsyncGRPOConfig, AsyncGRPOTrainer
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, TreeRow

from prefix_ledger import AsyncCall
from prefix_ledger.integrations.trl.asynchronous import loop
from prefix_ledger.integrations.trl.vllm import TrlVllm
from prefix_ledger.layer.identity import digest
from tests.support.processes import wait_until
from tests.support.trl import stand_ins, tiny
from tests.support.trl.launches import be_impatient, weights_of

GENERATIONS = 3
HELD_AT = 2  # tokens for each version of the weights


def _write(kind, line):
    with Path(os.environ["TINY_NOTES"], f"{kind}-lines").open("a") as file:
        print(json.dumps(line), file=file)


def lines(launch, kind):
    file = launch.notes / f"{kind}-lines"
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


class Straggling(AsyncRolloutLoop):
    """The rollouts in TINY_STRAGGLERS get two tokens from each version of the weights, until step TINY_RELEASE."""

    async def setup(self):
        if os.environ.get("TINY_OUTAGE"):
            be_impatient()
        stream, append = TrlVllm.stream, AsyncCall.append
        stragglers, release = os.environ.get("TINY_STRAGGLERS", "").split(), int(os.environ.get("TINY_RELEASE", 999))

        async def held_back(source, rest):
            name, given = loop._underway.get().episode.name, 0
            # A long queue at the kill would keep the stragglers from being trained on before the job ends.
            while stragglers and name not in stragglers and not self.rollout_buffer.empty():
                await asyncio.sleep(0.01)
            if name in stragglers:
                rest = replace(rest, sampling={**rest.sampling, "min_tokens": rest.max_tokens})
            async for tokens in stream(source, rest):
                if name not in stragglers:
                    yield tokens
                    continue
                for place in range(len(tokens.ids)):
                    if given and given % HELD_AT == 0:
                        await self._worker.flush()
                        _write("held", name)
                        version = self._worker.weight_version
                        while version == self._worker.weight_version < release:
                            await asyncio.sleep(0.01)
                    given, one = given + 1, slice(place, place + 1)
                    arrays = tokens.arrays and {key: rows[one] for key, rows in tokens.arrays.items()}
                    version = self._worker.weight_version
                    yield type(tokens)(tokens.ids[one], tokens.logprobs[one], weight_version=version, arrays=arrays)
                yield replace(tokens, ids=[], logprobs=[], arrays=None)

        def noted(call, ids, *args, **options):
            _write("append", [call.rollout.name, call.name, call.tokens, len(ids)])
            append(call, ids, *args, **options)

        TrlVllm.stream, AsyncCall.append = held_back, noted


class _Watched(AsyncGRPOTrainer):
    loop_cls = Straggling

    def get_train_dataloader(self):
        _write("began", time.time())
        return super().get_train_dataloader()

    def compute_loss(self, model, inputs, **options):
        first = self.rollout_worker._loop_kwargs["dataset_start_index"] if self.rollout_worker else None
        if first is not None:
            samples = inputs["samples"][0][inputs["samples"][0][:, 1] > 0].tolist()
            _write("sample", [self.state.global_step + 1, [[first + group, tokens] for group, tokens in samples]])
            _write("largest set", [self.state.global_step + 1, int(inputs["sampling_mask_counts"].max())])
        return super().compute_loss(model, inputs, **options)

    def before_the_kill(self):
        """Each straggler must have durable tokens from two versions."""
        here, stragglers = SimpleNamespace(notes=Path(os.environ["TINY_NOTES"])), os.environ.get("TINY_STRAGGLERS", "")
        wait_until(lambda: all(lines(here, "held").count(name) >= 2 for name in stragglers.split()))


class _Weights(TrainerCallback):
    def __init__(self, seconds_of_a_step, also_saves_at):
        self._seconds, self._also_saves_at = seconds_of_a_step, also_saves_at

    def on_pre_optimizer_step(self, *_, **__):
        time.sleep(self._seconds)

    def on_step_end(self, args, state, control, model, **_):
        control.should_save |= state.global_step == self._also_saves_at
        _write("ended", time.time())
        weights = weights_of(model)
        if state.is_world_process_zero:
            _write("weights", [state.global_step, weights])


def _name_the_samples():
    """Each row then says which prompts its samples are of, and gives a digest of each one's tokens."""
    pack = TreeRow.pack

    def named(row):
        samples = [[each["group_id"], int(digest(each["input_ids"])[:12], 16)] for each in row.samples]
        return {**pack(row), "samples": torch.tensor(samples)}

    TreeRow.pack = named


def trainer(
    model, output_dir, *, rows=40, is_stream=False, extras=(), seconds_of_a_step=0, also_saves_at=None, **settings
):
    stand_ins.install()
    _name_the_samples()
    defaults = {
        "max_steps": 12,
        "save_steps": 3,
        "num_generations": GENERATIONS,
        "max_completion_length": 24,
        "max_concurrent_rollouts": 9,
        "max_staleness": 20,
        "token_budget": 240,
        "max_tool_calling_iterations": 0,  # or a call of a tool that it does not have would make a second sample
        "learning_rate": 1e-4,
        "gradient_checkpointing": False,
        "use_cpu": True,
        "bf16": False,
        "report_to": [],
        "disable_tqdm": True,
    }
    data = Dataset.from_dict({"prompt": [[{"role": "user", "content": f"count to {row}"}] for row in range(rows)]})
    data = data.to_iterable_dataset() if is_stream else data
    parts = {
        "reward_funcs": [tiny.variety],
        "train_dataset": data,
        "callbacks": [_Weights(seconds_of_a_step, also_saves_at)],
        **dict(extras),
    }
    return _Watched(model, args=AsyncGRPOConfig(str(output_dir), **{**defaults, **settings}), **parts)
