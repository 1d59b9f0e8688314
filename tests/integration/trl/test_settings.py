"""What is refused at the start, and what the fingerprint sees."""

import functools
import json

import pytest

from prefix_ledger.errors import UsageError
from prefix_ledger.integrations.trl import durable, fingerprint
from tests.support.trl import tiny

pytestmark = pytest.mark.isolated


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"save_only_model": True}, "save_only_model"),
        ({"sync_ref_model": True, "beta": 0.1}, "sync_ref_model"),
        ({"ignore_data_skip": True, "auto_find_batch_size": False}, "ignore_data_skip"),
        ({"generation_kwargs": {"num_beams": 2, "max_time": 5}}, "num_beams.*max_time"),
        ({"max_completion_length": None}, "max_completion_length"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_by_name(model, tmp_path, settings, named):
    with pytest.raises(UsageError, match=named):
        durable(tiny.trainer(model, tmp_path, **settings))


def test_misuse_is_refused(model, tmp_path):
    with pytest.raises(UsageError, match="takes a GRPOTrainer, an RLOOTrainer or an AsyncGRPOTrainer, not str"):
        durable("trainer")
    trainer = durable(tiny.trainer(model, tmp_path))
    with pytest.raises(UsageError, match="durable already"):
        durable(trainer)
    with pytest.raises(UsageError, match="absent, which is not a folder"):
        trainer.train(tmp_path / "absent")
    with pytest.raises(UsageError, match=r"has no trainer_state\.json"):
        trainer.train(model)


def test_an_output_that_cannot_be_stored_is_named_and_the_trainer_is_left_as_it_was(model, tmp_path, url):
    def rollouts(prompts, trainer):
        return {**tiny.own_rollouts(prompts, trainer), "socket": object()}

    trainer = durable(tiny.trainer(model, tmp_path, extras={"rollout_func": rollouts}), url=url)
    with pytest.raises(UsageError, match="has a object, and only JSON"):
        trainer.train()
    assert trainer.rollout_func is rollouts
    assert "_save_checkpoint" not in vars(trainer)


def shorter_than(limit):
    return lambda completion_ids, **_: [len(ids) < limit for ids in completion_ids]


class Judge:
    def __init__(self, strictness):
        self.strictness, self.connection = strictness, object()

    def __call__(self, **_):
        return []


def typed_in(source):
    exec(source, names := {"__name__": "typed"})
    return names["reward"]


def rewarding(function):
    return {"extras": {"reward_funcs": [function]}}


@pytest.mark.parametrize(
    ("before", "after", "differs"),
    [
        ({}, {"save_steps": 5, "eval_steps": 3, "run_name": "other", "gradient_checkpointing": True}, []),
        ({}, {"max_steps": 9}, ["max_steps"]),
        ({"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 2}, {"max_steps": 9}, []),
        ({"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 0.5}, {"max_steps": 9}, ["max_steps"]),
        ({}, {"seed": 1, "top_p": 0.5}, ["seed", "top_p"]),
        ({}, {"answers": [0] * 12}, ["train_dataset"]),
        (rewarding(shorter_than(3)), rewarding(shorter_than(3)), []),
        (rewarding(shorter_than(3)), rewarding(shorter_than(4)), ["reward function 1"]),
        (rewarding(Judge(1)), rewarding(Judge(1)), []),
        (rewarding(Judge(1)), rewarding(Judge(2)), ["reward function 1"]),
        (rewarding(functools.partial(tiny.variety, a=1)), rewarding(tiny.variety), ["reward function 1"]),
        (
            rewarding(typed_in("def score(): return 1\ndef reward(): return [score() for _ in ()]")),
            rewarding(typed_in("def score(): return 2\ndef reward(): return [score() for _ in ()]")),
            ["reward function 1"],
        ),
    ],
)
def test_the_fingerprint_changes_with_the_learning_and_with_nothing_else(model, tmp_path, before, after, differs):
    was = fingerprint.learning(tiny.trainer(model, tmp_path / "a", **before))
    now = fingerprint.learning(tiny.trainer(model, tmp_path / "b", **{**before, **after}))
    assert sorted(name for name in was.keys() | now.keys() if was.get(name) != now.get(name)) == differs


def test_the_fingerprint_has_none_of_the_users_text(model, tmp_path):
    options = {"chat_template_kwargs": {"system": "CANARY"}, "prompts": ["CANARY"] * 4, **rewarding(Judge("CANARY"))}
    assert "CANARY" not in json.dumps(fingerprint.learning(tiny.trainer(model, tmp_path, **options)))
