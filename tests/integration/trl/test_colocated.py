"""GRPOTrainer with a real vLLM in its own process. vLLM's build for CPUs cannot take new weights."""

import os
import sys
import sysconfig

import pytest

from tests.support.tools import tool
from tests.support.trl import tiny
from tests.support.trl.launches import Kill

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


def test_a_colocated_engines_calls_continue_in_mid_call(new_job, tmp_path, monkeypatch):
    # The launches find our packages first, and then those of vLLM's own environment.
    [theirs] = tool("vllm").parents[1].glob("lib/*/site-packages")
    path = os.pathsep.join([os.environ["PYTHONPATH"], sysconfig.get_path("purelib"), str(theirs)])
    monkeypatch.setattr(sys, "path", [*sys.path, str(theirs)])
    for name, value in {**ENVIRONMENT, "PYTHONPATH": path}.items():
        monkeypatch.setenv(name, value)
    engine = {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 128, "generation_kwargs": {}}
    job = new_job(
        model=tiny.write_model(tmp_path, width=128), max_completion_length=24, max_steps=4, learning_rate=0, **engine
    )
    first = job.launch(Kill("append", 3, 41))
    last = job.launch()

    reused, generated = last.metric("ledger/reused_tokens"), last.metric("ledger/generated_tokens")
    lengths = last.metric("completions/mean_length")
    assert (reused[3], generated[3]) == (4 * lengths[3], 0)
    assert (reused[4], generated[4]) == (40, 4 * lengths[4] - 40)
    assert first.counts["reward"] + last.counts["reward"] == 8
    # The engine's log-probabilities are the trainer's, before the cut and after it, up to its bfloat16.
    assert max(last.metric("sampling/sampling_logp_difference/max").values()) < 0.3
