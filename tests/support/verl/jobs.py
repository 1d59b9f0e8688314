"""A verl job, started by verl's own command line. Each launch gets a Ray cluster of its own, to be killed whole."""

import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import psycopg
from psycopg.rows import namedtuple_row

from tests.support.processes import wait_until
from tests.support.services.ray_cluster import ray_cluster
from tests.support.verl import notes, task

HERE = Path(__file__).parent
ROLLOUT, ACTOR = "actor_rollout_ref.rollout", "actor_rollout_ref.actor"
SWITCH = f"+{ROLLOUT}.agent.agent_loop_manager_class"
PLUG_IN = {SWITCH: "prefix_ledger.integrations.verl.DurableManager", "+prefix_ledger.slice_tokens": 8}
SETTINGS = {
    "algorithm.adv_estimator": "grpo",
    "data.train_batch_size": 4,
    "data.max_prompt_length": 16,
    "data.max_response_length": 48,
    "data.dataloader_num_workers": 0,
    "actor_rollout_ref.model.external_lib": "tests.support.verl.stand_ins",
    "+actor_rollout_ref.model.override_config.attn_implementation": "eager",
    f"{ACTOR}.optim.lr": 0.01,
    f"{ACTOR}.ppo_mini_batch_size": 2,
    f"{ACTOR}.ppo_micro_batch_size_per_gpu": 4,
    f"{ROLLOUT}.name": "stand_in",
    f"{ROLLOUT}.n": 2,
    f"{ROLLOUT}.tensor_model_parallel_size": 1,
    f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu": 4,
    f"{ROLLOUT}.agent.num_workers": 1,
    f"{ROLLOUT}.multi_turn.tool_config_path": HERE / "tools.yaml",
    f"{ROLLOUT}.multi_turn.function_tool_path": HERE / "function_tools.py",
    "reward.num_workers": 1,
    "reward.custom_reward_function.path": HERE / "user_code.py",
    "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
    "trainer.device": "cpu",
    "trainer.n_gpus_per_node": 1,
    "trainer.logger": "[console]",
    "trainer.val_before_train": False,
}
ASYNCHRONOUS = {
    "colocate_async": {"trainer.v1.trainer_mode": "colocate_async"},
    "separate_async": {
        "trainer.v1.trainer_mode": "separate_async",
        "trainer.v1.separate_async.parameter_sync_step": 2,
        "algorithm.rollout_correction.bypass_mode": True,
        f"{ROLLOUT}.nnodes": 1,
        f"{ROLLOUT}.checkpoint_engine.backend": "file",
        f"{ROLLOUT}.checkpoint_engine.custom_backend_module": "tests.support.verl.server",
    },
}
ENVIRONMENT = {
    "VERL_USE_EXTERNAL_MODULES": "tests.support.verl.no_gpu",
    "HF_HUB_OFFLINE": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "GLOO_SOCKET_IFNAME": "lo",
}


class Launch:
    def __init__(self, folder):
        self.folder, self.output = folder, ""
        self.durable = set()  # what the ledger was seen to have. One more slice may be answered before the kill lands

    def __getitem__(self, kind):
        """The notes of that kind, but for validation's."""
        return [each for each in notes.read(self.folder, kind) if "validation" not in each.get("sample", "")]

    def generated(self):
        """Each token as (sample, weight version, place in the context)."""
        return [(each["sample"], each["version"], each["place"]) for each in self["generated"]]

    def answered(self):
        """Those that the server got as far as returning."""
        return {
            (each["sample"], each["version"], each["prompt_tokens"] + offset)
            for each in self["answered"]
            for offset in range(each["tokens"])
        }

    def go_on(self, place):
        """Lets the trainer pass a place at which the plan has it stall."""
        (self.folder / place).touch()

    def metric(self, name):
        """Its value at each step, as verl printed it."""
        steps = dict(re.findall(rf"step:(\d+) .*?{name}:(?:np\.float\d+\()?([\d.e+-]+)", self.output))
        return {int(step): float(value) for step, value in steps.items()}

    def learned(self, first=1, last=1000):
        return [each for each in self["learned"] if first <= each["update"] <= last]


class Job:
    """Without a `url`, it is stock verl."""

    def __init__(self, folder, model, url, settings=(), rows=16):
        self.folder, self.url, self._launches = folder, url, 0
        self.settings = {
            **SETTINGS,
            "actor_rollout_ref.model.path": model,
            "data.train_files": task.write_data(folder / "train.jsonl", rows),
            "data.val_files": task.write_data(folder / "validation.jsonl", 2, "validation"),
            "trainer.default_local_dir": folder / "saves",
            **({**PLUG_IN, "+prefix_ledger.store": folder / "store"} if url else {}),
            **dict(settings),
        }

    def overrides(self, changes=()):
        return [f"{name}={value}" for name, value in {**self.settings, **dict(changes)}.items()]

    def sql(self, query):
        with psycopg.connect(self.url, row_factory=namedtuple_row) as connection:
            return connection.execute(query).fetchall()

    @contextmanager
    def started(self, changes=(), **plan):
        """Gives the launch and its driver. On the way out, SIGKILL ends every process of the cluster."""
        self._launches += 1
        launch = Launch(self.folder / f"launch-{self._launches}")
        launch.folder.mkdir()
        (launch.folder / "plan.json").write_text(json.dumps(plan))
        own = {
            notes.FOLDER: str(launch.folder),
            "HF_HOME": str(self.folder / "hf"),
            "PREFIX_LEDGER_URL": self.url or "",
        }
        command = [sys.executable, "-m", "verl.trainer.main_ppo", f"hydra.run.dir={launch.folder}"]
        log = launch.folder / "driver.log"
        with patch.dict(os.environ, ENVIRONMENT | own), ray_cluster("--num-cpus=16", "--num-gpus=2") as cluster:
            forks = cluster.folder / "forks"
            cluster.spawn(sys.executable, "-m", "tests.support.verl.forking", forks)
            python = f"{sys.executable} -S {HERE}/forking.py {forks}"
            command.append(f"ray_kwargs.ray_init.runtime_env.py_executable='{python}'")
            with log.open("w") as output:
                driver = cluster.spawn(*command, *self.overrides(changes), stdout=output, stderr=subprocess.STDOUT)
            try:
                yield launch, driver
            finally:
                cluster.kill()
                logs = [*sorted(cluster.folder.glob("session_latest/logs/worker-*")), log]
                launch.output = "".join(each.read_text(errors="replace") for each in logs)
                (launch.folder / "output.log").write_text(launch.output)

    def run(self, changes=(), *, fails=False, **plan):
        with self.started(changes, **plan) as (launch, driver):
            driver.wait(600)
        assert bool(driver.returncode) == fails, launch.output[-6000:]
        return launch

    def killed(self, changes=(), *, version, held, among=(), also=lambda: True, **plan):
        """It dies once that many samples are held on those weights, and all that the server has answered is durable."""
        with self.started(changes, **plan) as (launch, driver):

            def is_time():
                samples = {each["sample"] for each in launch["held"] if each["version"] == version}
                return len(samples) >= held and samples >= set(among) and self._is_at_rest(launch) and also()

            self.wait_until(launch, driver, is_time)
        return launch

    def killed_in(self, place, changes=(), **plan):
        """It dies in an update or a save, such as "save 4", once all that the server has answered is durable."""
        with self.started(changes, stalls=[place], **plan) as (launch, driver):
            self.wait_until(launch, driver, lambda: launch["stalled"] and self._has_all_tokens(launch))
        return launch

    def wait_until(self, launch, driver, condition):
        def is_time():
            assert driver.poll() is None, (launch.folder / "driver.log").read_text()[-6000:]
            return condition()

        wait_until(is_time, timeout=600, interval=0.25)

    def _is_at_rest(self, launch):
        """What is not held is complete, and the ledger has all that was answered."""
        if not self.url:
            return True
        [(waiting,)] = self.sql("SELECT count(*) FROM ledger.rollouts WHERE NOT complete AND rollout LIKE '%.0'")
        return not waiting and self._has_all_tokens(launch)

    def _has_all_tokens(self, launch):
        launch.durable = launch.answered()
        return not self.url or self.sql(_TOKENS_OF_THIS_LAUNCH) == [(len(launch.durable),)]


# A seal has all of its call's tokens, and says how many of them were stored before.
_TOKENS_OF_THIS_LAUNCH = """
SELECT coalesce(sum((data->>'tokens')::int - coalesce((data->>'prefix_tokens')::int, 0)), 0) FROM ledger.events
WHERE type IN ('cut', 'seal') AND launch = (SELECT max(launch) FROM ledger.events)
"""
