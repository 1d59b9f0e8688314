"""What looks outward cannot be started by a test that has a network."""

import pytest

from tests.support import isolation
from tests.support.engines.vllm_server import Vllm
from tests.support.processes import ROOT
from tests.support.services.ray_cluster import ray_cluster


def test_ray_and_vllm_refuse_to_start_outside_the_namespace(monkeypatch, tmp_path):
    monkeypatch.setattr(isolation, "IS_ISOLATED", False)
    monkeypatch.setattr("subprocess.Popen", None)
    with pytest.raises(RuntimeError, match="Ray runs only"), ray_cluster():
        pass
    with pytest.raises(RuntimeError, match="vLLM runs only"):
        Vllm("model", tmp_path / "log")


@pytest.mark.parametrize("trainer", ["trl", "verl"])
def test_every_file_of_a_trainers_tests_is_marked(trainer):
    files = list((ROOT / "tests/integration" / trainer).glob("test_*.py"))
    assert files
    assert [file.name for file in files if not isolation.is_marked(file, "isolated")] == []
