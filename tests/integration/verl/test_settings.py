"""What is refused at the start."""

import sys

import pytest
from hydra import compose, initialize_config_module

from prefix_ledger.errors import UsageError
from prefix_ledger.integrations.verl import DurableManager, settings
from tests.support.processes import run
from tests.support.verl.jobs import ACTOR, ROLLOUT, Job

pytestmark = [pytest.mark.isolated, pytest.mark.timeout(1400)]


@pytest.fixture
def configured(tmp_path, model):
    job = Job(tmp_path, model, "postgresql:///unused")
    with initialize_config_module("verl.trainer.config", version_base=None):
        yield lambda changes=(): compose("ppo_trainer", job.overrides(changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"+prefix_ledger.slices": 3}, "takes the settings run, url, store, slice_tokens, keep_for, .*not slices"),
        ({"+prefix_ledger.slice_tokens": 0}, "slice_tokens must be a whole number above 0"),
        ({"+prefix_ledger.run": 7}, "run must be text"),
        ({"+prefix_ledger.url": "postgresql://me:CANARY@localhost/db"}, "has a password"),
        ({"+prefix_ledger.url": "CANARY"}, "not a PostgreSQL URL"),
        ({f"{ROLLOUT}.full_determinism": True}, "full_determinism"),
        ({"+prefix_ledger.required": "please"}, "required must be True or False"),
        ({f"{ACTOR}.checkpoint.async_save": True}, "async_save: verl never finishes"),
        ({f"{ROLLOUT}.name": "trtllm"}, "ignores max_tokens"),
        ({"skip.rollout_tq.enable": True}, "skip.rollout_tq.enable"),
        ({"trainer.v1.sampler.custom_sampler.path": "mine.py"}, "custom_sampler"),
        ({"trainer.v1.trainer_mode": "mine"}, "trainer_mode=mine"),
        ({"+trainer.v1.sync.parameter_sync_step": 2}, "parameter_sync_step"),
    ],
)
def test_a_setting_that_cannot_work_is_named(configured, changes, message):
    with pytest.raises(UsageError, match=message) as refusal:
        settings.read(configured(changes), machines=1)
    assert "CANARY" not in str(refusal.value)


def test_several_machines_need_a_database_that_all_can_reach(configured, monkeypatch):
    with pytest.raises(UsageError, match="on several machines"):
        settings.read(configured(), machines=2)
    monkeypatch.setenv("PREFIX_LEDGER_URL", "postgresql://me:CANARY@localhost/db")
    chosen = settings.read(configured(), machines=2)
    assert "CANARY" in chosen.url and "CANARY" not in repr(chosen)


def test_another_trainer_than_v1_is_refused(configured):
    with pytest.raises(UsageError, match=r"trainer\.use_v1=True"):
        DurableManager.create(config=configured(), llm_client=None)


def test_another_version_of_verl_is_refused(tmp_path):
    (tmp_path / "verl-0.10.0.dist-info").mkdir()
    (tmp_path / "verl-0.10.0.dist-info/METADATA").write_text("Name: verl\nVersion: 0.10.0\n")
    result = run(sys.executable, "-c", "import prefix_ledger.integrations.verl", env={"PYTHONPATH": tmp_path})
    assert "needs verl 0.9.1, and this is verl 0.10.0" in result.stderr
