"""The tutorial, typed as it stands: its programs are saved, its commands run, and their output is what it shows."""

import os
import re
import signal
import sys
from pathlib import Path

from tests.support.processes import ROOT, run

PAGE = (ROOT / "docs/tutorial.md").read_text()


def test_each_command_prints_what_the_tutorial_shows(url, tmp_path):
    for name, program in re.findall(r"Save this as\s`(.+?)`.*?```python\n(.*?)```", PAGE, re.DOTALL):
        (tmp_path / name).write_text(program)
    shown = "".join(re.findall(r"```console\n(.*?)```", PAGE, re.DOTALL))
    env = {"PREFIX_LEDGER_URL": url, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    seen = ""
    for command in re.findall(r"^\$ (.*)", shown, re.MULTILINE):
        result = run("sh", "-c", f"exec {command}", cwd=tmp_path, env=env)
        assert (result.returncode in (0, -signal.SIGKILL), result.stderr) == (True, "")
        seen += f"$ {command}\n{result.stdout}" + "Killed\n" * bool(result.returncode)
    assert seen == shown
    assert seen.count("Killed") == 2
