"""A brief, seeded run of each fuzzer."""

import sys

import pytest

from tests.support.processes import ROOT, run

pytestmark = pytest.mark.peers


@pytest.mark.parametrize(("target", "runs"), [("payload", 30_000), ("pack", 10_000), ("export", 100)])
def test_only_the_products_own_errors_escape(target, runs, tmp_path):
    options = ("-seed=1", f"-runs={runs}", f"-artifact_prefix={tmp_path}/")
    environment = {"TMPDIR": tmp_path, "PYTHONHASHSEED": 0}
    # Through a shell that forks: else libFuzzer would take this process's peak memory for its own.
    done = run(
        "sh",
        "-c",
        '"$@"; exit $?',
        "sh",
        sys.executable,
        "-m",
        "tests.fuzz",
        target,
        *options,
        cwd=ROOT,
        env=environment,
    )
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
    assert f"Done {runs} runs" in done.stderr and "NEW" in done.stderr
