"""The commands that only read, all run by a user who is nothing but an auditor."""

import json
import signal
import subprocess
from datetime import datetime

import pytest
from psycopg.conninfo import conninfo_to_dict

from prefix_ledger.audit.live import tail
from prefix_ledger.postgres.console import psql_command
from prefix_ledger.postgres.roles import setup_script
from tests.support.commands import Commands
from tests.support.operations import login, night_shift, operate, report, select, send
from tests.support.processes import kill_group, run_cli, spawn_cli

RUN = "grpo-7b"


@pytest.fixture(scope="module")
def auditor(module_url):
    night_shift(module_url, store="file:///nowhere")
    return login(module_url, "auditor")


def test_runs_and_checkpoints(auditor):
    assert [(run["run"], run["head"], run["rollouts"]) for run in report(auditor, "runs")] == [(RUN, 2, 2)]
    assert operate(auditor, "runs").stdout.splitlines()[1].split()[:6] == [RUN, "live", "1", "2", "2", "2"]
    found = [(c["state"], c["pinned"], c["missing_fragments"]) for c in report(auditor, "checkpoints", RUN)]
    assert found == [("committed", True, 0), ("committed", False, 0), ("open", False, 1)]
    assert "committed, head" in operate(auditor, "checkpoints", RUN, "--retained").stdout


def test_status_says_what_needs_attention(auditor):
    found = report(auditor, "status", RUN)
    assert found["waiting_for"] == ["w1"]
    assert found["rollouts"] == {"live": 2, "complete": 1}
    assert found["calls"]["running"] == {"calls": 1, "tokens": 8}
    assert [(r["code"], r["count"]) for r in found["recent_refusals"]] == [("missing_fragments", 1)]
    assert sum(row["bytes"] for row in found["storage"]) == 255 - 4
    text = operate(auditor, "status", RUN).stdout
    assert "! checkpoint 3 waits for w1\n! no collector has passed yet, and the backlog is 3" in text


@pytest.mark.parametrize(
    ("name", "state", "reason", "holders", "words"),
    [
        ("live", "protected", "prefix", [None, 2, 3], "call 'c' of the live rollout 'c', checkpoint 2"),
        ("old", "protected", "checkpoint", [1], "checkpoint 1 (pinned, 'step-1')"),
        ("env", "protected", "checkpoint", [1], "checkpoint 1"),
        ("loose", "collectable", "sealed", [], "waits for the collector"),
        ("stray", "condemned", "orphan", [], "no command ever recorded it"),
        ("gone", "deleted", "sealed", [], "It was deleted by postgres on "),
        ("a", "retired", "trained", [1, 2], "was retired as trained"),
        ("b", "live", "complete", [None, 2], "waits to be trained on"),
        ("c", "live", "under_way", [None, 2, 3], "in attempt 1"),
    ],
)
def test_why(auditor, name, state, reason, holders, words):
    found = report(auditor, "why", RUN, name)
    assert (found["state"], found["reason"], [h["checkpoint"] for h in found["holders"]]) == (state, reason, holders)
    assert words in operate(auditor, "why", RUN, name).stdout


def test_why_explains_a_packs_file_and_lists_a_rollouts_keys(url):
    c, pack = Commands(), "c-1-1-0123456789abcdef-s0"
    keys = [f"{pack}#0", f"{pack}#1"]
    send(url, c.start())
    assert "Do not delete it" in operate(url, "why", "run", pack).stderr
    send(
        url,
        *(
            each
            for name, key in zip("ab", keys, strict=True)
            for each in (c.admit(name), c.begin(name), c.cut(name, key))
        ),
    )
    send(url, c.retire("a"), c.cut("b", f"{pack}0#0", 4))
    said = operate(url, "why", "run", f"store/run/.packs/{pack}").stdout
    assert said.startswith(f"{pack} is protected: it is a pack of 2 keys (1 protected and 1 collectable)")
    assert [key["key"] for key in report(url, "why", "run", "b")["key_list"]] == [keys[1], f"{pack}0#0"]
    assert keys[0] in operate(url, "why", "run", "a").stdout
    for command, state in (
        (c.retire("b"), "collectable"),
        (c.condemn(*keys), "condemned"),
        (c.deleted(*keys), "deleted"),
    ):
        send(url, command)
        assert report(url, "why", "run", pack)["state"] == state


def test_why_on_holds_ended_rollouts_and_names_that_are_both(url):
    c = night_shift(url)
    send(url, c.admit("old", "w0"), c.hold("incident"), c.restore(checkpoint=1))
    assert "on hold: 'incident'" in report(url, "why", RUN, "loose")["explanation"]
    assert report(url, "why", RUN, "old")["reason"] == "prefix"
    assert report(url, "why", RUN, "old", "--rollout")["reason"] == "abandoned"
    assert report(url, "why", RUN, "a")["state"] == "live"
    send(url, c.admit("z", "w0", launch=2), c.finish(launch=2))
    assert report(url, "why", RUN, "z")["reason"] == "finished"


@pytest.mark.parametrize("command", ["status", "why k", "events", "checkpoints", "pin 1", "finish", "unhold h"])
def test_a_mistyped_run_suggests_the_near_ones(auditor, command):
    name, *rest = command.split()
    result = operate(auditor, name, "grpo-7", *rest)
    assert (result.returncode, result.stdout) == (1, "")
    assert f"near names: {RUN}" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "exit_code", "words"),
    [
        (["why", RUN, "never"], 1, "has never recorded a key or rollout 'never'"),
        (["why", RUN, "\udcff"], 2, "UTF-8"),
        (["status", "\udcff"], 2, "UTF-8"),
        (["events", RUN, "--type", "cuts"], 2, "no event has the type 'cuts'"),
        (["events", RUN, "--code", "missing_fragment"], 2, "no refusal has the code 'missing_fragment'"),
        (["sql", "SELECT nothing FROM runs"], 2, 'column "nothing" does not exist'),
        (["sql", "SELECT 1; SELECT 2"], 2, "multiple commands"),
        (["sql", ""], 2, "one statement"),
        (["sql", "SELECT 1 AS a, 2 AS a", "--json"], 2, "use AS"),
        (["sql", "SELECT * FROM ledger_state.keys"], 1, "permission denied"),
        (["hold", RUN, "h"], 1, "permission denied"),
    ],
)
def test_bad_input_gets_its_cause(auditor, arguments, exit_code, words):
    result = operate(auditor, *arguments)
    assert (result.returncode, result.stdout) == (exit_code, "")
    assert words in result.stderr


@pytest.mark.parametrize(
    ("flags", "condition", "count"),
    [
        ("", "true", None),
        ("--type cut --type refused", "type IN ('cut', 'refused')", None),
        ("--type commit", "type = 'commit'", None),
        ("--rollout b --call c --after 17", "rollout = 'b' AND call = 'c' AND position > 17", None),
        ("--code missing_fragments --launch 1", "code IS NOT NULL", None),
        ("--last 7", "true", 7),
        ("--last 3 --type admit", "type = 'admit'", 3),
        ("--last 99 --after 4", "position > 4", None),
        ("--last 0", "false", None),
    ],
)
def test_events_with_filters_across_pages(auditor, monkeypatch, flags, condition, count):
    monkeypatch.setattr(tail, "_PAGE", 4)
    lines = operate(auditor, "events", RUN, *flags.split(), "--json").stdout.splitlines()
    expected = select(auditor, f"SELECT position FROM ledger.events WHERE {condition} ORDER BY position")
    assert [json.loads(line)["position"] for line in lines] == [row["position"] for row in expected[-(count or 0) :]]


def test_users_text_stays_text(url):
    c, name = Commands(), "'; --\u202e:run %s"
    send(url, c.start(), c.admit(name), c.hold(name, reason="\x1b[2J\n"))
    shown = [
        operate(url, *arguments).stdout
        for arguments in (["events", "run"], ["status", "run"], ["why", "run", name], ["sql", "TABLE holds"])
    ]
    assert all("\\u202e" in text and not {"\x1b", "\u202e"} & set(text) for text in shown)
    assert len(shown[0].splitlines()) == 4


def test_follow_and_watch_go_on_until_interrupted(url):
    c = Commands()
    send(url, c.start(), c.admit("first"))
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": {"PREFIX_LEDGER_URL": url}}
    with (
        spawn_cli("events", "run", "--follow", "--type", "admit", "--json", **options) as following,
        spawn_cli("status", "run", "--watch", "--json", **options) as watching,
    ):
        assert json.loads(following.stdout.readline())["rollout"] == "first"
        assert json.loads(watching.stdout.readline())["rollouts"]["live"] == 1
        send(url, c.join(), c.admit("second"))
        assert json.loads(following.stdout.readline())["rollout"] == "second"
        assert any(json.loads(line)["rollouts"]["live"] == 2 for line in watching.stdout)
        for process in (following, watching):
            kill_group(process, signal.SIGINT)
            assert (process.wait(120), process.stderr.read()) == (0, "")


def test_sql_runs_one_query_that_only_reads(auditor, module_url, monkeypatch):
    monkeypatch.setenv("PREFIX_LEDGER_PG_BIN", "/nowhere")
    query = "SELECT state, sum(bytes) AS bytes FROM storage WHERE state LIKE 'del%' GROUP BY state"
    assert report(auditor, "sql", query) == [{"state": "deleted", "bytes": 4}]
    assert operate(auditor, "sql", query).stdout == "state    bytes\ndeleted  4\n"
    result = operate(module_url, "sql", "DELETE FROM ledger_state.keys RETURNING key")
    assert (result.returncode, "may only read" in result.stderr) == (2, True)


def test_sql_opens_psql_with_the_password_out_of_its_arguments(tcp_url):
    arguments, _ = psql_command(tcp_url)
    assert conninfo_to_dict(tcp_url)["password"] not in " ".join(arguments)
    result = run_cli("sql", "--url", tcp_url, input="SELECT count(*) + 41 + 1 FROM ledger.runs;")
    assert (result.returncode, "42" in result.stdout) == (0, True), result


def test_the_roles_script_keeps_its_lines(auditor):
    """On one line, its first comment would swallow the rest, and psql would do nothing without a word."""
    assert operate(auditor, "roles").stdout.splitlines() == setup_script().splitlines()


def test_times_are_in_utc_whatever_the_operators_zone(auditor):
    [first] = select(auditor, "SELECT at FROM ledger.events WHERE position = 1")
    result = run_cli("events", RUN, "--url", auditor, env={"TZ": "JST-9"})
    assert datetime.fromisoformat(result.stdout.splitlines()[1].split()[1]) == first["at"].replace(microsecond=0)


def test_sql_gives_valid_json_and_knows_an_unmigrated_database(auditor, empty_url):
    query = "SELECT 'NaN'::float AS a, ARRAY['-Infinity'::float] AS b, 'hi'::bytea AS c"
    assert report(auditor, "sql", query) == [{"a": "NaN", "b": ["-Infinity"], "c": "\\x6869"}]
    assert operate(auditor, "sql", "TABLE nothing").returncode == 2
    result = operate(empty_url, "sql", "TABLE runs")
    assert (result.returncode, "prefix-ledger migrate" in result.stderr) == (1, True)
