"""The manual, tried: the cookbook after a drill with no superuser, the backup and restore, the list of commands."""

import json
import re

import psycopg
import pytest
import typer.main
from psycopg.sql import quote

from prefix_ledger.cli.main import app
from prefix_ledger.postgres import schema
from tests.support.operations import login, night_shift, operate, owned_database, report, select, tuples
from tests.support.processes import ROOT, run, run_cli

pytestmark = pytest.mark.slow

_COOKBOOK = (ROOT / "docs/reference/sql.md").read_text()
RECIPES = dict(re.findall(r"^### (.+)\n\n```sql\n((?s:.+?))```", _COOKBOOK, re.MULTILINE))


class Drilled:
    def __init__(self, server, store):
        self.owner, admin = owned_database(server, "drilled")
        schema.migrate(self.owner)
        select(admin, operate(admin, "roles").stdout)
        self.writer, self.collector, self.auditor = (login(admin, role) for role in ("writer", "collector", "auditor"))
        result = run_cli("drill", "--json", "--store", store, "--url", self.writer, "--collector-url", self.collector)
        assert result.returncode == 0, result
        self.report = json.loads(result.stdout)
        self.run = self.report["run"]
        handed_out = "SELECT answer -> 'keys' ->> 0, rollout FROM ledger.events WHERE run = %s AND type = 'consume'"
        self.key, self.rollout = tuples(self.auditor, handed_out, self.run)[0]

    def ask(self, question, **variables):
        values = {"run": self.run, "key": self.key, "rollout": self.rollout, **variables}
        return select(self.auditor, re.sub(r":'(\w+)'", lambda match: quote(values[match[1]]), RECIPES[question]))


@pytest.fixture(scope="module")
def drilled(postgres_server, tmp_path_factory):
    return Drilled(postgres_server, tmp_path_factory.mktemp("store"))


def test_the_drill_passes_under_the_roles(drilled):
    assert drilled.report["passed"]
    writer, collector = (tuples(url, "SELECT current_user::text")[0][0] for url in (drilled.writer, drilled.collector))
    by_role = "SELECT DISTINCT role FROM ledger.events WHERE type = %s"
    assert tuples(drilled.auditor, by_role, "cut") == [(writer,)]
    assert tuples(drilled.auditor, by_role, "deleted") == [(collector,)]
    assert report(drilled.auditor, "status", drilled.run)["attention"] == []


def test_the_cookbook_answers_each_question(drilled):
    answers = {question: drilled.ask(question) for question in RECIPES}
    assert len(answers) == _COOKBOOK.count("```sql")

    assert answers["Why is the store growing?"] == answers["Was the rule ever broken?"] == []
    assert [row["state"] for row in answers["Why is this key still here?"]] == ["deleted"]
    [deletion] = answers["Who deleted it, and why?"]
    assert deletion["pid"]
    changes = [row["change"] for row in answers["What happened to this key?"]]
    assert (changes[0], "handed_out" in changes, changes[-2:]) == ("recorded", True, ["condemned", "deleted"])
    assert {"admit", "consume", "seal"} <= {row["type"] for row in answers["What happened to this rollout?"]}
    assert len(answers["Which shards slow checkpoints down?"]) == 2
    restore = answers["What did the last crash cost?"][-1]
    assert (restore["type"], restore["tokens_recovered"] > 0) == ("restore", True)
    [collector] = answers["Is the collector alive?"]
    assert (collector["host"], collector["error"], collector["backlog"]) == (deletion["host"], None, None)


def test_the_cookbook_on_a_run_in_trouble(drilled):
    """A drill ends with nothing stored and no checkpoint open."""
    troubled = {"run": night_shift(drilled.writer).run}
    assert [row["shard"] for row in drilled.ask("Which shard is this checkpoint waiting for?", **troubled)] == ["w1"]
    assert drilled.ask("Why is the store growing?", **troubled)[0]["size"] == "224 bytes"
    assert len(drilled.ask("Why is this key still here?", key="live", **troubled)) == 3
    assert [row["code"] for row in drilled.ask("What is being refused?", **troubled)] == ["missing_fragments"]
    assert [(r["host"], r["backlog"]) for r in drilled.ask("Is the collector alive?", **troubled)] == [(None, 1)]


def test_the_runbooks_backup_and_restore(url, postgres_server, tmp_path):
    c = night_shift(url)
    owner, admin = owned_database(postgres_server, "restored")
    for program, flags, *rest in [
        ("pg_dump", "--format=custom", f"--file={tmp_path}/dump", url),
        ("pg_restore", "--no-owner --no-acl --exit-on-error", f"--dbname={owner}", tmp_path / "dump"),
    ]:
        assert f"{program} {flags} " in (ROOT / "docs/operations/runbook.md").read_text()
        result = run(postgres_server.programs() / program, *flags.split(), *rest)
        assert result.returncode == 0, result.stderr
    select(admin, operate(admin, "roles").stdout)

    checks = report(login(admin, "auditor"), "doctor", exit_code=1)["checks"]
    assert [check["check"] for check in checks if check["result"] != "ok"] == ["fsync"]
    assert select(owner, "TABLE ledger.events ORDER BY position") == select(
        url, "TABLE ledger.events ORDER BY position"
    )
    assert report(login(admin, "writer"), "hold", c.run, "restored")["ok"]
    assert "may only send condemn" in operate(login(admin, "collector"), "pin", c.run, 1).stderr
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        select(owner, "DELETE FROM ledger_state.events")


def test_the_manual_lists_every_command():
    table = (ROOT / "docs/reference/cli.md").read_text().partition("## Commands\n")[2].partition("\n## ")[0]
    assert set(re.findall(r"^\| `([\w-]+)", table, re.MULTILINE)) == set(typer.main.get_command(app).commands)
