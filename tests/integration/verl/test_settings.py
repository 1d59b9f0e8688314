"""What is refused at the start, and what counts as another job."""

import json
import shutil
import sys
from types import SimpleNamespace

import datasets
import pytest
from hydra import compose, initialize_config_module

from prefix_ledger import Ledger
from prefix_ledger.errors import UsageError
from prefix_ledger.integrations.verl import DurableManager, fingerprint, settings
from tests.support.processes import run
from tests.support.verl import task
from tests.support.verl.jobs import ACTOR, HERE, ROLLOUT, Job

pytestmark = [pytest.mark.isolated, pytest.mark.timeout(1400)]


@pytest.fixture
def configured(tmp_path, model):
    job = Job(tmp_path, model, "postgresql:///unused")
    with initialize_config_module("verl.trainer.config", version_base=None):
        yield lambda changes=(): compose("ppo_trainer", job.overrides(changes))


def learning(config, rows=8):
    class Data(list):
        dataframe = datasets.Dataset.from_list([task.row(index) for index in range(rows)])

    return fingerprint.learning(SimpleNamespace(config=config, train_dataset=Data()))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"+prefix_ledger.slices": 3}, "takes the settings run, url, store, slice_tokens, keep_for, not slices"),
        ({"+prefix_ledger.slice_tokens": 0}, "slice_tokens must be a whole number above 0"),
        ({"+prefix_ledger.run": 7}, "run must be text"),
        ({"+prefix_ledger.url": "postgresql://me:CANARY@localhost/db"}, "has a password"),
        ({"+prefix_ledger.url": "CANARY"}, "not a PostgreSQL URL"),
        ({f"{ROLLOUT}.full_determinism": True}, "full_determinism"),
        ({f"{ROLLOUT}.enable_rollout_routing_replay": True}, "routed experts"),
        ({"skip.rollout_tq.enable": True}, "skip.rollout_tq.enable"),
        ({"trainer.v1.sampler.custom_sampler.path": "mine.py"}, "custom_sampler"),
        ({"trainer.v1.trainer_mode": "mine"}, "trainer_mode=mine"),
        ({"+trainer.v1.sync.parameter_sync_step": 2}, "parameter_sync_step"),
        ({"algorithm.use_kl_in_reward": True, "algorithm.kl_ctrl.type": "adaptive"}, "adaptive coefficient"),
        ({f"{ACTOR}.checkpoint.save_contents": "[model,extra]"}, "save_contents without optimizer"),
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


@pytest.mark.parametrize(
    ("changes", "differing"),
    [
        ({"trainer.save_freq": 5, "trainer.experiment_name": "b", f"{ROLLOUT}.agent.num_workers": 5}, []),
        ({f"{ACTOR}.checkpoint.async_save": True, f"{ACTOR}.fsdp_config.param_offload": True}, []),
        (
            {f"{ROLLOUT}.val_kwargs.n": 4, "+prefix_ledger.slice_tokens": 9, f"{ACTOR}.optim.total_training_steps": 9},
            [],
        ),
        ({"data.seed": 1}, ["data.seed"]),
        ({"trainer.nnodes": 2}, ["trainer.nnodes"]),
        ({"algorithm.gamma": 0.5}, ["algorithm.gamma"]),
        ({"critic.optim.lr": 0.5}, ["critic"]),
        ({"+reward.reward_kwargs.style": "terse"}, ["reward.reward_kwargs.style"]),
    ],
)
def test_a_setting_counts_unless_it_is_known_to_be_harmless(configured, changes, differing):
    was, now = learning(configured()), learning(configured(changes))
    assert [name for name in was | now if was.get(name) != now.get(name)] == differing


def test_the_number_of_steps_counts_if_the_schedule_depends_on_it(configured):
    cosine = {f"{ACTOR}.optim.lr_scheduler_type": "cosine"}
    assert learning(configured(cosine)) != learning(configured({**cosine, f"{ACTOR}.optim.total_training_steps": 9}))


def test_files_count_by_what_is_in_them(configured, model, tmp_path, monkeypatch):
    (tmp_path / "tools.yaml").write_text("tools: [{class_name: own_tools.Tally}]")
    (tmp_path / "loops.yaml").write_text("[{name: own, _target_: own_tools.Loop}]")
    monkeypatch.syspath_prepend(tmp_path)
    copies = {
        "actor_rollout_ref.model.path": shutil.copytree(model, tmp_path / "model"),
        "reward.custom_reward_function.path": shutil.copy(HERE / "user_code.py", tmp_path / "reward.py"),
        f"{ROLLOUT}.multi_turn.function_tool_path": shutil.copy(HERE / "function_tools.py", tmp_path / "functions.py"),
    }
    assert learning(configured(copies)) == learning(configured())
    copies[f"{ROLLOUT}.multi_turn.tool_config_path"] = tmp_path / "tools.yaml"
    copies[f"{ROLLOUT}.agent.agent_loop_config_path"] = tmp_path / "loops.yaml"
    shutil.copy(HERE / "user_code.py", tmp_path / "own_tools.py")
    was = learning(configured(copies))
    task.write_model(tmp_path / "model", seed=1)
    for name in ("reward.py", "functions.py", "own_tools.py"):
        (tmp_path / name).write_text((tmp_path / name).read_text() + "limit = 1\n")
    now = learning(configured(copies), rows=9)
    differing = {name for name in was if was[name] != now[name]}
    assert differing == {*list(copies)[:3], "tool classes", "agent loop classes", "train_dataset"}


def test_a_model_from_the_hub_counts_by_its_revision_and_a_module_by_its_source(configured, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    named = {"actor_rollout_ref.model.path": "us/ours", "reward.custom_reward_function.path": "pkg://own_reward"}
    found = []
    for revision in ("a" * 40, "b" * 40):
        files = {"refs/main": revision, f"snapshots/{revision}/config.json": "{}", "../own_reward.py": f"# {revision}"}
        for name, text in files.items():
            (tmp_path / "models--us--ours" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "models--us--ours" / name).write_text(text)
        found.append(learning(configured(named)))
    assert {name for name in found[0] if found[0][name] != found[1][name]} == set(named)


def test_the_ledger_can_name_the_last_part_and_holds_no_text(configured, url, tmp_path, caplog):
    parts = learning(configured({"+reward.reward_kwargs.rubric": "CANARY"}))
    assert "CANARY" not in json.dumps(parts)
    with Ledger.connect(url) as ledger:
        for each in (parts, {**parts, max(parts): "other"}):
            ledger.start_or_restore("job", ["w"], tmp_path / "store", redo=True, label="start", fingerprint=each)
    assert f"{max(parts)} differs" in caplog.text
