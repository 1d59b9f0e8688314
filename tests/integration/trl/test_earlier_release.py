"""A job that release 0.2.0 was running when it was killed goes forward. That release is taken from the repository."""

import os
import pickle
import subprocess
import sys

import pytest
import trl
from packaging.version import Version

from prefix_ledger.postgres import schema
from tests.support.processes import ROOT
from tests.support.trl import tiny
from tests.support.trl.launches import Job

pytestmark = pytest.mark.isolated

RELEASE = "401f37d"
PROGRAM = """
import os, pickle, sys
from transformers import TrainerCallback
from prefix_ledger.integrations.trl import durable
from prefix_ledger.postgres import schema
from tests.support.trl import tiny

class Kill(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 4:
            os._exit(9)

model, folder, url, options = pickle.load(sys.stdin.buffer)
schema.migrate(url)
trainer = tiny.trainer(model, folder / "out", **options)
trainer.add_callback(Kill())
durable(trainer, url=url, store=folder / "store").train(resume_from_checkpoint=True)
"""
TOOLS = {"calls": ["double", "add"], "extras": {"tools": [tiny.double], "environment_factory": tiny.Tally}}

if Version("1.16") <= Version(trl.__version__) < Version("1.21"):  # what it took, so `make test-old-trl` runs this

    @pytest.mark.parametrize("options", [{"save_steps": 10}, {**TOOLS, "max_tool_calling_iterations": 2}])
    def test_its_run_is_found_and_none_of_its_work_is_done_again(model, tmp_path, empty_url, options):
        archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True).stdout
        subprocess.run(["tar", "-x", "ledger", "gc", "migrations"], cwd=tmp_path, input=archive, check=True)
        package = (tmp_path / "ledger").rename(tmp_path / "prefix_ledger")
        for name in ("gc", "migrations"):
            (tmp_path / name).rename(package / name)
        job, path = Job(model, tmp_path / "job", empty_url, **options), f"{tmp_path}:{os.environ['PYTHONPATH']}"
        given = pickle.dumps((model, job.folder, job.url, options))
        earlier = subprocess.run([sys.executable, "-c", PROGRAM], input=given, env={**os.environ, "PYTHONPATH": path})
        assert earlier.returncode == 9
        schema.migrate(job.url)

        last = job.launch()
        assert [last.metric("ledger/generated_tokens")[step] > 0 for step in (3, 4, 5)] == [False, False, True], (
            last.log
        )
        # Today's names have a second part, behind a dot.
        assert job.query("SELECT run LIKE '%%.%%', launch, finished FROM ledger.runs WHERE run = %s") == [
            (False, 2, True)
        ]
