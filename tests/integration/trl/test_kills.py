"""However a job is killed, it ends with the unbroken run's weights, and does nothing twice that was stored."""

import ctypes
import os
import signal
import threading
from collections import Counter

import pytest
from peft import LoraConfig

from prefix_ledger.integrations.trl import turn
from prefix_ledger.integrations.trl.sampler import LiveModel
from tests.support.trl import tiny
from tests.support.trl.launches import Job, Kill

pytestmark = pytest.mark.isolated

AGENT = {"max_steps": 4, "learning_rate": 1e-3, "max_tool_calling_iterations": 2}
TOOLS = {**AGENT, "calls": ["double", "fetch", "fail"], "extras": {"tools": [tiny.double, tiny.fetch, tiny.fail]}}
ENVIRONMENT = {**AGENT, "calls": ["add"], "extras": {"environment_factory": tiny.Tally}}
MID_CALL = 20  # passes of the model into a batch, by which two rounds of tokens have been appended


@pytest.fixture(scope="module")
def unbroken(model, tmp_path_factory, module_url):
    return Job(model, tmp_path_factory.mktemp("unbroken"), module_url, max_steps=8, save_steps=3).launch()


def survives(job, unbroken, *kills):
    """Gives the last launch. The rewards are quick, and so are computed again."""
    once = {"token", "tool", "rollout_func"}
    launches = [*map(job.launch, kills), job.launch()]
    done = sum((launch.counts for launch in launches), Counter())
    assert launches[-1].weights == unbroken.weights, launches[-1].log
    assert {kind: done[kind] for kind in once} == {kind: unbroken.counts[kind] for kind in once}
    assert job.query("SELECT * FROM ledger.violations WHERE run = %s") == []
    return launches[-1]


def test_a_kill_in_mid_call_two_steps_past_a_save_costs_no_generation(new_job, unbroken):
    job = new_job(max_steps=8, save_steps=3)
    last = survives(job, unbroken, Kill("forward", 5, MID_CALL))

    tokens = unbroken.metric("ledger/generated_tokens")
    reused, generated = last.metric("ledger/reused_tokens"), last.metric("ledger/generated_tokens")
    assert [(reused[step], generated[step]) for step in (4, 5)] == [(tokens[4], 0), (tokens[5], 0)]
    assert 0 < reused[6] < tokens[6] == reused[6] + generated[6]
    assert last.metric("reward") == unbroken.metric("reward")
    longest = unbroken.metric("completions/max_length")
    assert last.counts["forward"] == longest[6] - 16 + longest[7] + longest[8]
    assert f"caught up at step 5: it reused {sum(reused.values()):.0f} tokens, and 8 whole rollouts" in last.log
    assert job.query("SELECT finished FROM ledger.runs WHERE run = %s") == [(True,)]
    assert job.query("SELECT key FROM ledger.protection WHERE run = %s AND state <> 'deleted'") == []


@pytest.mark.parametrize(
    "kills",
    [
        pytest.param([Kill("forward", 2, MID_CALL)], id="before the first save"),
        pytest.param([Kill("mid-save", 3), Kill("mid-save", 6)], id="in a save"),
        pytest.param([Kill("commit", 6)], id="between a save and its commit"),
        pytest.param([Kill("forward", 5, MID_CALL), Kill("learn", 4), Kill("forward", 5, 10)], id="in mid-redo"),
        pytest.param([Kill("rotate", 8)], id="after the last save"),
    ],
)
def test_a_kill(new_job, unbroken, kills):
    job = new_job(max_steps=8, save_steps=3, save_total_limit=1)
    survives(job, unbroken, *kills)
    if kills[0].point != "rotate":
        assert [folder.name for folder in (job.folder / "out").glob("checkpoint-*")] == ["checkpoint-8"]


def test_a_save_that_was_cut_short_is_passed_over_even_when_named(new_job, unbroken):
    job = new_job(max_steps=8, save_steps=3)
    job.launch(Kill("mid-save", 6))
    last = job.launch(resume=job.folder / "out/checkpoint-6")
    assert (last.weights, last.metric("ledger/generated_tokens")[6]) == (unbroken.weights, 0)
    assert "checkpoint-6 was cut short" in last.log


def test_sigterm_saves_every_token_and_exits(new_job, unbroken):
    last = survives(new_job(max_steps=8, save_steps=3), unbroken, Kill("forward", 4, 13, signal.SIGTERM))
    longest = unbroken.metric("completions/max_length")
    assert last.counts["forward"] == sum(longest[step] for step in (5, 6, 7, 8)) - 13


@pytest.mark.parametrize(
    ("options", "kills"),
    [
        pytest.param(TOOLS, [Kill("tool-answer", 1), Kill("turn", 3, 2), Kill("forward", 3, 2)], id="tools"),
        pytest.param(ENVIRONMENT, [Kill("turn", 3, 2)], id="an environment"),
        pytest.param({"extras": {"rollout_func": tiny.own_rollouts}}, [Kill("learn", 3)], id="rollout_func"),
        pytest.param(
            {"num_iterations": 2, "steps_per_generation": 3, "gradient_accumulation_steps": 2, "max_steps": 8},
            [Kill("forward", 3, MID_CALL), Kill("learn", 5)],
            id="a save in the middle of a batch",
        ),
        pytest.param(
            {"gradient_accumulation_steps": 2, "steps_per_generation": 1, "prompts": tiny.PROMPTS[:6], "save_steps": 4},
            [Kill("learn", 5)],
            id="later epochs",
        ),
        pytest.param(
            {
                "chat": True,
                "extras": {"peft_config": LoraConfig(target_modules=["q_proj", "v_proj"], lora_dropout=0.2)},
                "beta": 0.1,
                "eval_strategy": "steps",
                "eval_steps": 1,
                "per_device_eval_batch_size": 4,
                "gradient_checkpointing": True,
            },
            [Kill("learn", 3, 2)],
            id="LoRA with dropout, chat and evaluation",
        ),
        pytest.param({"processes": 2}, [Kill("forward", 3, MID_CALL, rank=1), Kill("mid-save", 4)], id="two processes"),
    ],
)
def test_a_kill_with(new_job, options, kills):
    unbroken = new_job(**options).launch()
    last = survives(new_job(**options), unbroken, *kills)
    assert sum(last.metric("ledger/reused_tokens").values()) > 0
    assert unbroken.counts["tool"] > 5 or options is not TOOLS


def test_tools_that_never_answer_the_same_are_not_asked_again(new_job):
    job, fresh = new_job(**TOOLS), {"TINY_FRESH_IDS": "1"}
    job.launch(Kill("learn", 3), environment=fresh)
    counts = job.launch(Kill("learn", 3), environment=fresh).counts
    assert counts.keys() == {"reward"}


def test_an_environment_that_answers_differently_restarts_the_turns_that_follow(new_job):
    job, fresh = new_job(**ENVIRONMENT), {"TINY_FRESH_IDS": "1"}
    job.launch(Kill("score", 3), environment=fresh)
    job.launch(Kill("learn", 3), environment=fresh)
    restarts = job.query("SELECT rollout, call FROM ledger.events WHERE run = %s AND data->>'restart' IS NOT NULL")
    assert restarts
    assert all(rollout.startswith("3.") and call != "turn-0" for rollout, call in restarts)
    assert job.launch(Kill("learn", 3), environment=fresh).counts == Counter()


def stuck_in_the_second_step():
    """As in a collective whose other process has died, the main thread never comes back to Python."""
    turn.GRACE_SECONDS, stock = 0.2, LiveModel.generate

    def generate(backend, *args):
        stock(backend, *args)
        if tiny.current.state.global_step == 1:
            libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGTERM]).start()
            libc.pthread_mutex_lock(mutex)
            libc.pthread_mutex_lock(mutex)

    LiveModel.generate = generate


def test_sigterm_ends_a_process_that_is_stuck_in_generation_and_saves_its_tokens(new_job):
    job = new_job(max_steps=2)
    job.launch(prepare=stuck_in_the_second_step, fails=128 + signal.SIGTERM)
    assert job.launch().counts["token"] == 0
