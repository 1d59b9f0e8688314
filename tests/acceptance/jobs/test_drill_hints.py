"""The commands that a drill ends with."""

import sys

from prefix_ledger.cli.commands.jobs.drill import _next_commands
from tests.support.commands import Commands
from tests.support.operations import send
from tests.support.processes import PROGRAM, run


def test_they_run_as_printed_with_nothing_on_path(url, tmp_path, monkeypatch):
    send(url, Commands().start())
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        patch.setattr(sys, "argv", [PROGRAM, "drill"])
        script = " && ".join(_next_commands("run"))
        result = run("/bin/sh", "-c", script, cwd=tmp_path, env={"PREFIX_LEDGER_URL": url})
    assert result.stdout.split()[:4] == ["type", "count", "start", "1"], result
    assert (tmp_path / "report.html").exists()


def test_a_url_before_the_command_is_asked_for_and_not_shown(monkeypatch):
    monkeypatch.setattr(sys, "argv", [PROGRAM, "--url=postgresql://me:secret@db/ledger", "drill"])
    assert [line.endswith(" --url URL") and "secret" not in line for line in _next_commands("run")] == [True, True]
