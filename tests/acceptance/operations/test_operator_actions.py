"""The commands that keep or free data."""

import os
import pty
import signal
import subprocess
from contextlib import contextmanager

import pytest

from tests.support.operations import login, night_shift, operate, report, send, tuples
from tests.support.processes import spawn_cli

RUN = "grpo-7b"
COLLECTABLE = "SELECT count(*), coalesce(sum(bytes), 0) FROM ledger.protection WHERE state = 'collectable'"
POSITION = "SELECT position FROM ledger.runs"


@pytest.fixture
def writer(url):
    night_shift(url)
    return login(url, "writer")


def frees(url, *arguments):
    """What the command said that it would free, which must be what became collectable."""
    [(keys, size)] = tuples(url, COLLECTABLE)
    said = report(url, *arguments, "--yes")["frees"]
    assert tuples(url, COLLECTABLE) == [(keys + said["keys"], size + said["bytes"])]
    return said["keys"], said["bytes"]


def test_each_command_frees_what_it_said(writer):
    assert report(writer, "unpin", RUN, 1, "--yes")["frees"] == {"keys": 2, "bytes": 1}
    assert frees(writer, "release", RUN, 1) == (2, 1)
    assert frees(writer, "finish", RUN) == (1, 128)
    assert frees(writer, "release", RUN, 2) == (3, 2 + 32 + 64)
    assert tuples(writer, "SELECT finished, head FROM ledger.runs") == [(True, None)]


def test_abort_frees_what_only_the_open_checkpoint_held(url):
    c = night_shift(url)
    send(url, c.begin("c", call="d"), c.admit("d", "w1"), c.abort(3), c.begin("d"), c.cut("d", "own", bytes=256))
    send(url, c.prepare(), c.retire("d"))
    assert frees(url, "abort", RUN) == (1, 256)
    assert "has no open checkpoint" in operate(url, "abort", RUN, "--yes").stderr


def test_pin_hold_and_unhold(writer):
    assert operate(writer, "pin", RUN, 2).stdout == "Pinned checkpoint 2.\n"
    assert tuples(writer, "SELECT checkpoint FROM ledger.checkpoints WHERE pinned ORDER BY 1") == [(1,), (2,)]
    assert report(writer, "hold", RUN, "one", "--reason", "NaN at step 12")["ok"]
    assert report(writer, "hold", RUN, "two")["ok"]
    assert tuples(writer, "SELECT name, reason FROM ledger.holds ORDER BY 1") == [
        ("one", "NaN at step 12"),
        ("two", None),
    ]
    assert tuples(writer, "SELECT keys FROM ledger.storage WHERE holder = 'hold'") == [(1,)]
    assert report(writer, "unhold", RUN, "one", "--yes")["frees"] == {"keys": 0, "bytes": 0}
    assert report(writer, "unhold", RUN, "two", "--yes")["frees"] == {"keys": 1, "bytes": 16}
    assert tuples(writer, "SELECT name FROM ledger.holds") == []


def test_without_a_terminal_or_with_bad_input_nothing_changes(writer):
    report(writer, "hold", RUN, "h")
    before = tuples(writer, POSITION)
    for command, exit_code, words in [
        *((each, 2, "no terminal to ask on. Pass --yes") for each in ("unpin 1", "abort", "finish", "unhold h")),
        ("release 1", 1, "checkpoint_pinned"),
        ("release 2 --yes", 1, "checkpoint_in_use"),
        ("release 9 --yes", 1, "has no checkpoint 9"),
        ("abort 2 --yes", 1, "committed, not open"),
        (f"release {10**30} --yes", 2, "2^53"),
        ("unhold other --yes", 2, "it has 'h'"),
    ]:
        name, *rest = command.split()
        result = operate(writer, name, RUN, *rest)
        assert (result.returncode, words in result.stderr, result.stdout) == (exit_code, True, ""), result
    assert tuples(writer, POSITION) == before


@contextmanager
def asked(url, *arguments):
    """Gives a function that answers the question, once the command has put it, and returns how it ended."""
    keyboard, terminal = pty.openpty()
    try:
        with spawn_cli(*arguments, "--url", url, stdin=terminal, stderr=subprocess.PIPE) as process:
            assert "That frees " in process.stderr.readline()

            def answer(text):
                os.write(keyboard, text.encode() + b"\n")
                return process.wait(120), process.stderr.read()

            yield answer
    finally:
        os.close(keyboard)
        os.close(terminal)


def test_on_a_terminal_it_asks_and_a_yes_cannot_end_a_newer_launch(url):
    c = night_shift(url)
    with asked(url, "abort", RUN) as decline, asked(url, "abort", RUN) as agree, asked(url, "finish", RUN) as late:
        assert decline("") == (1, "Go ahead? [y/N] Nothing was changed.\n")
        assert tuples(url, "SELECT open_checkpoint FROM ledger.runs") == [(3,)]
        assert agree("y")[0] == 0
        assert tuples(url, "SELECT open_checkpoint FROM ledger.runs") == [(None,)]
        send(url, c.restore())
        exit_code, said = late("yes")
    assert (exit_code, "stale_launch" in said) == (1, True)
    assert tuples(url, "SELECT finished FROM ledger.runs") == [(False,)]


def test_a_collector_that_a_test_ran_in_its_own_process_hears_no_later_signal(url):
    """It would end the test's process a few seconds after any SIGTERM."""
    before = signal.getsignal(signal.SIGTERM)
    assert operate(url, "gc").returncode == 0
    assert (signal.set_wakeup_fd(-1), signal.getsignal(signal.SIGTERM)) == (-1, before)
