"""The cases run with only loopback for a network, since Ray looks outward and listens on every address."""

from pathlib import Path

import pytest

from tests.support.services.ray_cluster import run_isolated


@pytest.mark.timeout(1600)
@pytest.mark.parametrize("name", ["sync", "saves", "worker", "settings", "async"])
def test_cases(name, tmp_path):
    assert run_isolated(Path(__file__).with_name(f"cases_{name}.py"), tmp_path, "-rP", "--timeout=1400").returncode == 0
