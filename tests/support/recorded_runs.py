"""Runs to audit, and ways to spoil their record."""

import hashlib
import json
from random import Random

from prefix_ledger.audit.admin.export import export
from prefix_ledger.audit.history.open_source import open_history
from tests.support.command_source import CommandSource
from tests.support.commands import Commands, accepted, entry, refused
from tests.support.oracle import Oracle


def random_commands(run, seed, count, redo=False):
    """Random commands, and what the naive model shows after each position that they reach."""
    oracle = Oracle()
    source = CommandSource(run, oracle, Random(seed), redo)
    commands, views = [], {}
    for _ in range(count):
        commands.append(source.next())
        oracle.answer(commands[-1])
        views[len(oracle.event_types)] = {**oracle.views(), "redo": oracle.redo_view()}
    return commands, views


def crashed_run(journal, run="run", rollout="r", **start):
    """A call is cut, saved, cut again and sealed. A restore undoes the last two steps, and the call goes on.

    The comments give positions.
    """
    c, again = Commands(run), Commands(run, launch=2)
    accepted(journal, c.start(**start), c.join(), c.admit(rollout), c.begin(rollout))  # 1 to 4
    accepted(journal, c.cut(rollout, "k1", bytes=40), *c.save(calls=[entry(rollout, 4)], label="first"))  # 5 to 8
    accepted(journal, c.cut(rollout, "k2", 4, bytes=40), c.seal(rollout, "t1", 8, bytes=100))  # 9, 10
    accepted(journal, c.restore(), again.join())  # 11, 12
    refused(journal, "stale_launch", c.complete(rollout))  # 13
    accepted(journal, again.consume(rollout, attempt=2), again.seal(rollout, "t2", 4, attempt=2, bytes=100))  # 14, 15
    accepted(journal, c.condemn("k1", "k2", "t1"), c.deleted("k2"))  # 16, 17
    return again


def spend(journal, c):
    """Takes a `crashed_run` to where it can be archived, at position 21."""
    keys = ("k1", "t1", "t2")
    accepted(journal, c.finish(), c.release(), c.condemn(*keys), c.deleted(*keys))


def exported(url, path, run="run"):
    with open_history(run, url, None) as history:
        export(history, path)
    return path


def rewrite(path, change):
    """Applies `change` to the list of lines, and hashes them again as docs/operations/export.md says."""
    lines = [json.loads(line) for line in path.read_bytes().splitlines()]
    change(lines)
    running, text = "", ""
    for line in lines:
        del line["hash"]
        body = json.dumps(line, separators=(",", ":"), ensure_ascii=False)[:-1]
        running = hashlib.sha256((running + body).encode()).hexdigest()
        text += f'{body},"hash":"{running}"}}\n'
    path.write_text(text, "utf-8")


def amend(line, part, **fields):
    line[part] = json.dumps({**json.loads(line[part]), **fields})


def tamper(sql, statement):
    """Changes the log as only its owner can, by switching its guards off."""
    with sql.transaction():
        sql.execute("ALTER TABLE ledger_state.events DISABLE TRIGGER USER")
        sql.execute(statement)
        sql.execute("ALTER TABLE ledger_state.events ENABLE TRIGGER USER")
