"""Whatever needs the real vLLM runs in a pytest of its own, in a network namespace."""

from pathlib import Path

import pytest

from tests.support.services.ray_cluster import run_isolated

pytestmark = [pytest.mark.peers, pytest.mark.timeout(1600)]


def test_cases(tmp_path):
    assert run_isolated(Path(__file__).with_name("cases_vllm.py"), tmp_path).returncode == 0
