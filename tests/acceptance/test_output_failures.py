"""A standard output that is full, closed, unread or not UTF-8 gives no traceback."""

import os
import sys

import pytest

from prefix_ledger.cli.commands.admin.gc import _say_work
from prefix_ledger.gc import Report
from tests.support.commands import Commands
from tests.support.operations import send
from tests.support.processes import PROGRAM, run


@pytest.fixture(autouse=True)
def _a_run(url):
    c = Commands()
    send(url, c.start(), c.admit("雪"))


@pytest.mark.parametrize("arguments", ["runs", "events run --json", "replay run --json"])
def test_a_full_disk_is_named(cli, arguments):
    with open("/dev/full", "w") as full:
        result = cli(*arguments.split(), stdout=full)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert "cannot write to standard output: No space left" in result.stderr


def test_a_reader_that_has_left_ends_the_command_quietly(cli):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe:
        result = cli("events", "run", "--follow", stdout=pipe)
    assert (result.returncode, result.stderr) == (1, "")


def test_a_closed_output_is_no_fault(url):
    result = run("sh", "-c", 'exec "$@" >&-', "sh", PROGRAM, "replay", "run", "--json", "--url", url)
    assert (result.returncode, result.stderr) == (0, "")


def test_what_the_locale_cannot_show_is_escaped(cli):
    assert "rollout=\\u96ea" in cli("events", "run", env={"PYTHONIOENCODING": "latin-1"}).stdout


def test_a_watching_collector_goes_on_without_its_output(monkeypatch):
    with open("/dev/full", "w") as full:
        monkeypatch.setattr(sys, "stdout", full)
        _say_work(Report("run", dry_run=False, keys_freed=1), as_json=True)
        assert os.path.samestat(os.fstat(full.fileno()), os.stat(os.devnull))
