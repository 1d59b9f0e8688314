"""A small run with one of everything that an operator asks about, and roles to ask as."""

import io
import json
import secrets
import signal
import sys
import threading
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from subprocess import CompletedProcess

import psycopg
import pytest
from psycopg.conninfo import make_conninfo
from psycopg.rows import dict_row

from prefix_ledger.cli.main import main
from tests.support.commands import Commands, accepted, digest, entry
from tests.support.journals import journal_on


@contextmanager
def _keeping_signals():
    """`gc` takes them over for good, as a program of its own may, and then exits a few seconds after any."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.set_wakeup_fd(-1)
            for number, handler in handlers.items():
                signal.signal(number, handler)


def operate(url, *arguments):
    """Runs `prefix-ledger` in this process, with no terminal, which spares each call the interpreter's start."""
    out, err = io.StringIO(), io.StringIO()
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(out), redirect_stderr(err), _keeping_signals():
        patch.setattr(sys, "argv", ["prefix-ledger", *map(str, arguments)])
        patch.setattr(sys, "stdin", io.StringIO())
        patch.setattr(sys, "excepthook", sys.excepthook)
        patch.setenv("PREFIX_LEDGER_URL", url)
        with pytest.raises(SystemExit) as ended:
            main()
    return CompletedProcess(arguments, ended.value.code, out.getvalue(), err.getvalue())


def report(url, *arguments, exit_code=0):
    result = operate(url, *arguments, "--json")
    assert result.returncode == exit_code, result
    return json.loads(result.stdout)


def send(url, *commands):
    with journal_on(url) as journal:
        return accepted(journal, *commands)


def select(url, query, *parameters):
    with psycopg.connect(url, autocommit=True, row_factory=dict_row) as connection:
        cursor = connection.execute(query, parameters or None)
        return cursor.fetchall() if cursor.description else []


def tuples(url, query, *parameters):
    return [tuple(row.values()) for row in select(url, query, *parameters)]


def login(url, *roles):
    """The same database, as a new user who has only these of the ledger's roles."""
    name = f"user_{secrets.token_hex(4)}"
    member = f"IN ROLE {', '.join(f'prefix_ledger_{role}' for role in roles)}" if roles else ""
    select(url, f"CREATE ROLE {name} LOGIN {member}")
    return make_conninfo(url, user=name)


def owned_database(server, name):
    """A new, empty database that a plain user owns: its URL for that user, and for a superuser."""
    select(server.url(), f"CREATE ROLE {name} LOGIN")
    select(server.url(), f"CREATE DATABASE {name} OWNER {name}")
    return make_conninfo(server.url(name), user=name), server.url(name)


def night_shift(url, run="grpo-7b", **start):
    """Checkpoint 1 is pinned, 2 is the head, and 3 waits for w1.

    `old` and `env` are held by checkpoint 1, `done` by 2, `live` by its call and by 2 and 3, and `late` by its call
    alone. `loose` is collectable, `doomed` condemned and `gone` deleted. Their sizes are powers of two.
    """
    c = Commands(run)
    state = {"key": "env", "digest": digest("env")}
    figures = {"cut": 1, "fell_back": 0, "hold_seconds": 0.25}
    commands = [
        *(c.start(["w0", "w1"], **start), c.join("w0"), c.join("w1")),
        *(c.admit("a", "w0"), c.begin("a"), c.cut("a", "old", bytes=1)),
        *(c.prepare(label="step-1"), c.fragment(1, "w0", [entry("a", 4)], state=state, report=figures)),
        c.seal("a", "done", prefix=4, bytes=2),
        *(c.admit("b", "w1"), c.fragment(1, "w1"), c.commit(1), c.pin(1)),
        *(
            c.begin("b"),
            c.cut("b", "gone", bytes=4),
            c.cut("b", "doomed", 4, bytes=8),
            c.cut("b", "loose", 8, bytes=16),
        ),
        *(c.seal("b", "answer", prefix=12, tokens=20, bytes=32), c.complete("b")),
        *(c.admit("c", "w0"), c.begin("c"), c.cut("c", "live", bytes=64)),
        *(c.prepare(label="step-2"), c.fragment(2, "w0", [entry("c", 4)]), c.fragment(2, "w1"), c.commit(2)),
        *(c.retire("a"), c.condemn("gone", "doomed", "stray"), c.deleted("gone")),
        *(c.prepare(label="step-3"), c.fragment(3, "w0", [entry("c", 4)]), c.cut("c", "late", 4, bytes=128)),
    ]
    with journal_on(url) as journal:
        accepted(journal, *commands)
        assert journal.apply([c.commit(3)])[0]["code"] == "missing_fragments"
    return c
