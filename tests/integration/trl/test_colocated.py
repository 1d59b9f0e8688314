"""GRPOTrainer with a real vLLM in its own process. vLLM's build for CPUs cannot take new weights."""

import os
import sys
import sysconfig
import uuid
from functools import partial
from multiprocessing import forkserver
from pathlib import Path

import pytest

from tests.support.tools import tool
from tests.support.trl import tiny
from tests.support.trl.launches import FSDP, Kill

pytestmark = pytest.mark.isolated

ENVIRONMENT = {
    "TORCH_COMPILE_DISABLE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


@pytest.fixture
def colocated(new_job, tmp_path, monkeypatch):
    # The launches find our packages first, and then those of vLLM's own environment.
    [theirs] = tool("vllm").parents[1].glob("lib/*/site-packages")
    path = os.pathsep.join([os.environ["PYTHONPATH"], sysconfig.get_path("purelib"), str(theirs)])
    monkeypatch.setattr(sys, "path", [*sys.path, str(theirs)])
    for name, value in {**ENVIRONMENT, "PYTHONPATH": path}.items():
        monkeypatch.setenv(name, value)
    engine = {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 1024, "learning_rate": 0}
    # TRL looks for vLLM when it is imported, so these launches cannot share a fork server with other tests'.
    forkserver._forkserver._stop()
    yield partial(new_job, model=tiny.write_model(tmp_path, width=128), **engine)
    forkserver._forkserver._stop()


def test_a_colocated_engines_calls_continue_in_mid_call(colocated):
    job = colocated(max_completion_length=24, max_steps=4)
    first = job.launch(Kill("append", 3, 41))
    last = job.launch()

    reused, generated = last.metric("ledger/reused_tokens"), last.metric("ledger/generated_tokens")
    lengths = last.metric("completions/mean_length")
    assert (reused[3], generated[3]) == (4 * lengths[3], 0)
    assert (reused[4], generated[4]) == (40, 4 * lengths[4] - 40)
    assert first.counts["token"] + last.counts["token"] == 4 * sum(lengths.values())
    # The engine's log-probabilities are the trainer's, before the cut and after it, up to its bfloat16.
    assert max(last.metric("sampling/sampling_logp_difference/max").values()) < 0.3


def test_every_rank_sends_the_weights_though_only_one_has_a_tool_loop_to_finish(colocated):
    tools = {"calls": ["double"], "extras": {"tools": [tiny.double]}, "max_tool_calling_iterations": 2}
    job = colocated(**FSDP, **tools, max_steps=2)
    job.launch(Kill("tool-answer", 1, rank=1))
    last = job.launch()
    assert last.counts["sync"] == 2
    assert last.metric("ledger/generated_tokens")[1] == 0 < last.metric("ledger/generated_tokens")[2]


def with_shared_memory_of_its_own(name):
    """vLLM's build for CPUs gives all jobs' shared memory one name, and cannot start while a killed one's is there."""
    from vllm.distributed.device_communicators.cpu_communicator import _CPUSHMDistributed

    _CPUSHMDistributed.make_group_name = staticmethod(lambda _: f"{name}-{Path(os.environ['TINY_NOTES']).name}")


def test_the_ranks_of_a_tensor_parallel_engine_continue_the_same_requests(colocated, request):
    name = f"prefix-ledger-test-{uuid.uuid4().hex}"
    request.addfinalizer(lambda: [file.unlink() for file in Path("/dev/shm").glob(f"{name}*")])
    halves = {"processes": 2, "vllm_tensor_parallel_size": 2, "prepare": partial(with_shared_memory_of_its_own, name)}
    job = colocated(**halves, max_completion_length=24, max_steps=2)
    job.launch(Kill("append", 1, 41, rank=1))
    last = job.launch()
    assert last.metric("ledger/reused_tokens")[2] >= 40
    # Had the ranks drawn different tokens, each would have run its half of the model on another text.
    assert max(last.metric("sampling/sampling_logp_difference/max").values()) < 0.3
