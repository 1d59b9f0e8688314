"""Whatever needs Ray runs in a pytest of its own, in a network namespace. Its report shows on failure, or with -s."""

from pathlib import Path

import pytest

from tests.support.services.ray_cluster import run_isolated

pytestmark = [pytest.mark.peers, pytest.mark.timeout(1600)]


def test_cases(tmp_path):
    assert run_isolated(Path(__file__).with_name("cases_ray.py"), tmp_path).returncode == 0
