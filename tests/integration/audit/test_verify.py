"""Verify finds each planted fault at its position, and rebuild mends the projections."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from prefix_ledger.audit.admin.rebuild import rebuild
from prefix_ledger.audit.verify.verifier import verify
from prefix_ledger.core.errors import DatabaseRefused
from prefix_ledger.core.state import RunState
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.projections import PROJECTIONS
from prefix_ledger.postgres.queries import drift
from tests.support.commands import accepted, digest
from tests.support.journals import journal_on, shown
from tests.support.operations import operate
from tests.support.recorded_runs import amend, crashed_run, exported, random_commands, rewrite, tamper


@pytest.fixture
def journal(url):
    with journal_on(url) as journal:
        yield journal


def rebuilt(url, run="run"):
    with Database(url) as database:
        return rebuild(database, run).corrected


def test_each_breach_of_the_rule_is_found_whatever_the_answer_says(journal, url, tmp_path):
    crashed_run(journal)
    sound = exported(url, tmp_path / "sound.jsonl").read_bytes()
    plants = [
        (16, "answer", {"condemned": ["k1"]}, "protected by checkpoint 1"),
        (16, "answer", {"condemned": ["t2"]}, "protected by a live call"),
        (17, "data", {"keys": ["t2"]}, "without being condemned"),
        (9, "data", {"key": "k1"}, "recorded or condemned before"),
        (9, "data", {"offset": 3}, "does not continue"),
        (10, "data", {"prefix_digest": digest("other")}, "does not extend"),
        (10, "data", {"tokens": 101}, "budget"),
        (15, "data", {"launch": 1}, "not under way"),
        (15, "data", {"attempt": 1}, "not the current one"),
        (15, "data", {"incarnation": 2}, "not the latest"),
        (14, "answer", {"keys": ["k1", "k2"]}, "hands out"),
        (7, "data", {"calls": []}, "does not match its digest"),
        (8, "answer", {"digest": digest("other")}, "commit's digest"),
        (11, "answer", {"launch": 3}, "out of turn"),
        (11, "answer", {"checkpoint": 9}, "cannot follow"),
        (5, "answer", {"ok": False}, "does not hold a command"),
    ]
    for position, part, fields, words in plants:
        path = tmp_path / "planted.jsonl"
        path.write_bytes(sound)
        rewrite(path, lambda lines: amend(lines[position - 1], part, **fields))  # noqa: B023
        verdict = verify(None, file=path)
        assert (verdict.ok, verdict.position) == (False, position), words
        assert words in verdict.faults[0].message


def test_a_ledger_that_forgets_its_checkpoints_is_caught_by_the_second_reckoning(journal, url, monkeypatch):
    monkeypatch.setattr(RunState, "checkpoints_holding", lambda state, key: [])
    crashed_run(journal)
    [fault] = verify("run", url).faults
    assert (fault.position, fault.check) == (16, "rule")
    assert "'k1', which is protected by checkpoint 1" in fault.message


def test_a_gap_is_named(journal, url, sql):
    crashed_run(journal)
    tamper(sql, "DELETE FROM ledger_state.events WHERE position = 13")
    verdict = verify("run", url)
    assert (verdict.position, verdict.faults[0].check, verdict.projections_compared) == (13, "log", False)


def test_each_wrong_projection_is_traced_to_its_event_and_mended(journal, url, sql, monkeypatch):
    monkeypatch.setattr(drift, "_PAGE_ROWS", 1)
    crashed_run(journal)
    crashed_run(journal, "neighbour")
    plants = [
        ("UPDATE ledger_state.keys SET died = NULL WHERE run = 1 AND key = 'k1'", 15, "keys"),
        ("UPDATE ledger_state.keys SET tokens = 1 WHERE run = 1", 5, "keys"),
        ("DELETE FROM ledger_state.keys WHERE run = 1 AND key = 't2'", 15, "keys"),
        ("DELETE FROM ledger_state.captures WHERE run = 1", 7, "captures"),
        ("DELETE FROM ledger_state.deletions WHERE run = 1", 17, "deletions"),
        ("UPDATE ledger_state.deletions SET bitmap = '\\x03' WHERE run = 1", 17, "deletions"),
        ("INSERT INTO ledger_state.undeleted VALUES (1, 'k1', '\\x01')", 17, "undeleted"),
        ("DELETE FROM ledger_state.tombstones WHERE run = 1", 16, "tombstones"),
        ("INSERT INTO ledger_state.retired VALUES (1, 'a', 3), (1, 'z', 3)", 17, "retired"),
        ("UPDATE ledger_state.checkpoints SET label = 'x' WHERE run = 1", 6, "checkpoints"),
        ("UPDATE ledger_state.runs SET launch = 0, lineage = '{}', keep = 9 WHERE id = 1", 17, "runs"),
    ]
    for statement, position, table in plants:
        rows = sql.execute(statement).rowcount
        verdict = verify("run", url)
        assert (verdict.position, verdict.fault_count) == (position, rows), statement
        assert verdict.faults[0].message.startswith(table)
        assert rebuilt(url) == {table: rows}
        assert verify("run", url).ok
    assert verify("neighbour", url).ok


def test_rebuild_needs_nothing_but_the_log(journal, url, sql):
    c = crashed_run(journal)
    before = [shown(sql, "*", view) for view in ("runs", "protection", "calls", "checkpoints")]
    sql.execute(f"TRUNCATE ledger_state.runs, {', '.join(str(each.table) for each in PROJECTIONS)}")
    with pytest.raises(DatabaseRefused, match="prefix-ledger rebuild"):
        journal.apply([c.start()])
    assert json.loads(operate(url, "rebuild", "run", "--json").stdout)["events"] == 17
    assert [shown(sql, "*", view) for view in ("runs", "protection", "calls", "checkpoints")] == before
    accepted(journal, c.complete("r", attempt=2))
    assert operate(url, "verify", "run").stdout.startswith("Run run is sound: its 18 events")


def test_a_rebuild_that_fails_changes_nothing(journal, url, sql, monkeypatch):
    crashed_run(journal)
    sql.execute("UPDATE ledger_state.runs SET head = NULL; DELETE FROM ledger_state.keys")
    correct = drift.correct
    monkeypatch.setattr(drift, "correct", lambda *arguments: (correct(*arguments), 1 / 0))
    with pytest.raises(ZeroDivisionError):
        rebuilt(url)
    result = operate(url, "verify", "run", "--json")
    assert (result.returncode, json.loads(result.stdout)["fault_count"]) == (1, 3)


def test_both_are_safe_beside_a_job_and_its_collector(journal, url):
    commands, expected = random_commands("run", 11, 500)
    journal.apply(commands[:20])
    turn = threading.Semaphore(0)

    def work():
        for first in range(20, len(commands), 4):
            if first % 80 == 20:
                turn.acquire(timeout=120)
            journal.apply(commands[first : first + 4])

    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(work)
        while not job.done():
            turn.release()
            assert verify("run", url).faults == []
            assert rebuilt(url) == {}
        job.result()
    verdict = verify("run", url)
    assert (verdict.ok, verdict.events) == (True, max(expected))
