"""`make test-clients` runs this: the real clients and vLLM, in a pytest of their own, in a network namespace."""

from pathlib import Path

import pytest

from tests.support.services.ray_cluster import run_isolated

pytestmark = pytest.mark.timeout(1600)


def test_cases(tmp_path):
    assert run_isolated(Path(__file__).with_name("cases_clients.py"), tmp_path).returncode == 0
