"""What only a job of several processes meets. They are two, on gloo."""

import os
from functools import partial

import pytest
from accelerate import ParallelismConfig
from transformers import AutoConfig, AutoModelForSequenceClassification
from transformers.distributed import DistributedConfig

from tests.support.trl import tiny
from tests.support.trl.launches import FSDP, Kill, on_a_machine_each

pytestmark = pytest.mark.isolated


def test_a_model_that_fsdp_has_sharded_resumes_in_mid_call(new_job):
    unbroken, job = new_job(**FSDP, max_steps=4).launch(), new_job(**FSDP, max_steps=4)
    job.launch(Kill("forward", 3, 20, rank=1))
    last = job.launch()
    assert last.weights == unbroken.weights, last.log
    assert last.metric("ledger/generated_tokens")[3] == 0 < last.metric("ledger/reused_tokens")[4]
    assert last.metric("ledger/drift")[4] == 0


def in_two_halves(model, out, **options):
    ParallelismConfig._validate_accelerator = lambda *_: None  # torch can do it on gloo, but accelerate refuses
    split = {"model_init_kwargs": {"distributed_config": DistributedConfig(tp_size=2)}, "save_strategy": "no"}
    return tiny.trainer(model, out, **split, **options)


def noted(completion_ids, **_):
    with open(f"{os.environ['TINY_NOTES']}/tokens-{os.environ['RANK']}", "a") as file:
        print(completion_ids, file=file)
    return tiny.variety(completion_ids)


def test_the_processes_that_share_one_copy_of_the_model_draw_the_same_tokens(new_job):
    options = {"processes": 2, "make": in_two_halves, "max_steps": 3, "extras": {"reward_funcs": [noted]}}
    unbroken, job = new_job(**options, max_completion_length=8).launch(), new_job(**options, max_completion_length=8)
    assert (unbroken.notes / "tokens-0").read_text() == (unbroken.notes / "tokens-1").read_text()
    job.launch(Kill("learn", 1))
    last = job.launch()
    assert (last.weights, last.metric("ledger/generated_tokens")[2]) == (unbroken.weights, 0)


def test_several_machines_need_a_database_that_all_can_reach(new_job):
    failed = new_job(processes=2).launch(prepare=on_a_machine_each, durable={"url": None}, fails=True)
    assert "on several machines, durable needs a url=" in failed.log


def with_a_reward_model(model, out, **options):
    config = AutoConfig.from_pretrained(model, num_labels=1)
    tiny.torch.manual_seed(0)
    judge = AutoModelForSequenceClassification.from_config(config)
    judge.register_forward_hook(lambda *_: tiny.note("judge"))
    tokenizer = tiny.PreTrainedTokenizerFast.from_pretrained(model)
    parts = {"reward_funcs": [judge], "reward_processing_classes": [tokenizer]}
    trainer = tiny.trainer(model, out, extras=parts, **options)
    trainer.reward_funcs[0] = AsDeepSpeedWrapsIt(trainer.reward_funcs[0])
    return trainer


class AsDeepSpeedWrapsIt(tiny.torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module, self.config, self.forward = module, {"zero_optimization": {"stage": 3}}, partial(module)
        self.scale = tiny.torch.nn.Parameter(tiny.torch.empty(0))
        self.scale.ds_tensor = tiny.torch.ones(2)
        self.register_forward_hook(self._gather)

    def _gather(self, *_):
        """ZeRO-3 leaves a small parameter whole after its first use."""
        self.scale.data = tiny.torch.ones(4)


def test_a_reward_model_is_not_run_again_even_as_deepspeed_wraps_it(new_job):
    job = new_job(processes=2, make=with_a_reward_model, max_steps=3, save_steps=10, max_completion_length=8)
    assert job.launch(Kill("step", 2)).counts["judge"] == 4
    assert job.launch().counts["judge"] == 2
