"""Earlier releases, installed from their commits. They share this environment's dependencies."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import Bench

_ROOT = Path(__file__).parents[2]
_COMMITS = {"0.1.0": "594772be3c08a2f2d0ee886c440468472d8e08f2", "0.2.0": "401f37d40e64563385197232a730e5b9ffe74160"}


def environment_of(bench: Bench, release: str | None) -> dict[str, str]:
    """For a process that is to import that release, and its `benchmarks`. With None, or `--tiny`, it gets this code."""
    path = [_ROOT]
    if release and not bench.tiny:
        folder = bench.new_folder()
        path = package, source = [folder / "package", folder / "source"]
        source.mkdir(parents=True)
        archive = subprocess.run(["git", "archive", _COMMITS[release]], cwd=_ROOT, stdout=subprocess.PIPE, check=True)
        subprocess.run(["tar", "-x"], cwd=source, input=archive.stdout, check=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(package), str(source)]
        subprocess.run(pip, stdout=sys.stderr, check=True)
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, path))}
