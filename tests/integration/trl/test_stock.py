"""What people build on TRL trains as it does in stock TRL, and resumes to the unbroken job's weights."""

import os

import pytest
import torch
from datasets import Dataset
from transformers import AutoConfig, Qwen3MoeConfig, Qwen3MoeForCausalLM, TrainerCallback
from trl import GRPOTrainer, RLOOTrainer

from prefix_ledger.audit import read_rollouts
from prefix_ledger.integrations.trl import durable
from tests.support.trl import tiny
from tests.support.trl.launches import Kill

pytestmark = pytest.mark.isolated


class Longer(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        tiny.current.generation_config.max_new_tokens = tiny.current.max_completion_length = 4 + state.global_step


class StopsAtThree(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == 3


class SamplesAgain(GRPOTrainer):
    """As DAPO does where a batch has no signal."""

    def _generate_and_score_completions(self, inputs):
        tries = []
        for _ in range(1 + self.state.global_step % 2):
            tries.append(super()._generate_and_score_completions(inputs))
        assert len({str(each["completion_ids"].tolist()) for each in tries}) == len(tries)
        return tries[-1]


def stream():
    return Dataset.from_dict({"prompt": tiny.PROMPTS[:4], "answer": range(4)}).to_iterable_dataset()


@pytest.fixture
def experts(tmp_path):
    folder = tiny.write_model(tmp_path)
    dense = AutoConfig.from_pretrained(folder).to_dict()
    shared = {
        name: dense[name] for name in dense if name.endswith(("_size", "_heads", "_layers", "_token_id", "_range"))
    }
    torch.manual_seed(0)
    config = Qwen3MoeConfig(**shared, moe_intermediate_size=16, num_experts=2, num_experts_per_tok=1)
    Qwen3MoeForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("kind", ["longer", "samples again", "rloo", "stream", "experts"])
def test_it_resumes_to_the_unbroken_weights_and_generates_nothing_twice(new_job, request, kind):
    options = {
        "longer": lambda: {"extras": {"callbacks": [Longer()]}, "max_completion_length": 4},
        "samples again": lambda: {"kind": SamplesAgain},
        "rloo": lambda: {"kind": RLOOTrainer},
        "stream": lambda: {"extras": {"train_dataset": stream()}, "save_steps": 3},
        "experts": lambda: {"model": request.getfixturevalue("experts")},
    }[kind]()
    options = {"max_completion_length": 12, "max_steps": 5, **options}
    unbroken, job = new_job(**options).launch(), new_job(**options)
    first, last = job.launch(Kill("learn", 3)), job.launch()
    assert last.weights == unbroken.weights, last.log
    assert first.counts["token"] + last.counts["token"] == unbroken.counts["token"]
    if kind == "stream":  # its epochs have no end, and it has no step left
        assert job.launch().weights == unbroken.weights
    if kind == "longer":
        assert list(unbroken.metric("completions/max_length").values()) == [4, 5, 6, 7, 8]


def test_a_callback_that_stops_early_does_not_cost_the_steps_since_the_save(new_job):
    job = new_job(max_completion_length=12, max_steps=4)
    job.launch(extras={"callbacks": [StopsAtThree()]})
    assert job.launch().metric("ledger/generated_tokens")[3] == 0


def test_keep_for_leaves_the_samples_of_each_step_to_be_read(new_job):
    job = new_job(max_completion_length=4, max_steps=3, save_steps=1, save_total_limit=1)
    generated = job.launch(durable={"run": "kept", "keep_for": "1h"}).counts["token"]
    rows = list(read_rollouts("kept", url=job.url, outcome="trained"))
    assert sum(len(row["token_ids"]) for row in rows) == generated
    assert len({row["batch"] for row in rows}) == 3


def test_a_checkpoint_goes_to_the_hub_only_once_it_is_whole(model, tmp_path, url):
    trainer, uploaded = tiny.trainer(model, tmp_path, max_steps=1, max_completion_length=4), []
    trainer.args.push_to_hub = True  # had the trainer been made with it, it would have asked the Hub for a repository
    trainer._push_from_checkpoint = lambda folder: uploaded.extend(os.listdir(folder))
    durable(trainer, url=url).train()
    assert {name for name in uploaded if "ledger" in name} == {"prefix_ledger.json", "prefix_ledger_0.pt"}
