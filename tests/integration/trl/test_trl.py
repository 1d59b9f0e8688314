"""The cases run with only loopback for a network, since TRL reports its use and torch listens on every address."""

import os
from pathlib import Path

import pytest

from tests.support.services.ray_cluster import run_isolated

pytestmark = [pytest.mark.peers, pytest.mark.timeout(1600)]

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "TRL_EXPERIMENTAL_SILENCE"):
        monkeypatch.setenv(name, "1")


def test_grpo_trainer(tmp_path):
    others = [HERE / f"cases_{name}.py" for name in ("settings", "sampler", "changes", "rewards", "stock")]
    assert run_isolated(HERE / "cases_kills.py", tmp_path, *others).returncode == 0


def test_with_a_vllm_server(tmp_path):
    chosen = ["-k", "not async_loop"] if "OLDEST_TRL" in os.environ else []
    assert run_isolated(HERE / "cases_vllm.py", tmp_path, *chosen).returncode == 0


if os.environ.get("SOAK"):  # each launch starts an engine

    def test_with_colocated_vllm(tmp_path):
        assert run_isolated(HERE / "cases_colocated.py", tmp_path).returncode == 0
