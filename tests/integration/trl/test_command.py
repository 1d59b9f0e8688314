"""A job that `trl grpo` would start from a YAML file."""

import json
import signal
import subprocess
import sys

import pytest
import yaml

from tests.support.trl import tiny

pytestmark = pytest.mark.isolated

REWARD = """
import os

def mine(completion_ids, trainer_state, **_):
    if trainer_state.global_step == 3 and not os.path.exists("killed"):
        open("killed", "w").close()
        os.kill(os.getpid(), 9)
    return [sum(ids) for ids in completion_ids]
"""


def test_the_same_command_goes_on_after_a_kill(model, tmp_path, url, sql):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.jsonl").write_text("".join(json.dumps({"prompt": each}) + "\n" for each in tiny.PROMPTS))
    (tmp_path / "judge.py").write_text(REWARD)
    job = {"model_name_or_path": model, "dataset_name": "data", "reward_funcs": ["judge.mine"], "output_dir": "out"}
    job |= {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "max_completion_length": 8, "num_generations": 2}
    job |= {"per_device_train_batch_size": 4, "use_cpu": True, "bf16": False, "ledger_run": "from-yaml"}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump({**job, "env": {"HF_HOME": str(tmp_path / "hub")}}))
    command = [sys.executable, "-m", "prefix_ledger.integrations.trl", "grpo", "--config", "job.yaml"]
    for status in (-signal.SIGKILL, 0):
        ended = subprocess.run([*command, "--ledger_url", url], cwd=tmp_path, capture_output=True, text=True)
        assert ended.returncode == status, ended.stderr
    steps = json.loads((tmp_path / "out/checkpoint-4/trainer_state.json").read_text())["log_history"]
    assert [step["ledger/generated_tokens"] > 0 for step in steps] == [True, True, False, False]
    assert sql.execute("SELECT run, finished FROM ledger.runs").fetchall() == [("from-yaml", True)]
    assert (tmp_path / "out/model.safetensors").exists()
