"""The extra `trl` can be installed beside what TRL's users have. This asks the package index, and installs nothing."""

import sys

import pytest

from tests.support.processes import ROOT, run

pytestmark = pytest.mark.peers


@pytest.mark.parametrize("beside", ["vllm==0.32.0", "vllm==0.35.0", "unsloth>=2026.10.9"])
def test_it_resolves(tmp_path, beside):
    (tmp_path / "beside.in").write_text(beside)
    sources = ROOT / "pyproject.toml", tmp_path / "beside.in"
    resolved = run(sys.executable, "-m", "uv", "pip", "compile", "--quiet", "--extra=trl", *sources, timeout=500)
    assert resolved.returncode == 0, resolved.stderr
    names = {line.partition("==")[0] for line in resolved.stdout.splitlines()}
    assert {"trl", "transformers", beside.partition("=")[0].rstrip(">")} <= names
