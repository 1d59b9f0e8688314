"""The drill passes on a sound product, and fails on a broken one for the right reason."""

import json
import signal
import subprocess

import pytest
from psycopg.conninfo import make_conninfo

from prefix_ledger.audit.history.open_source import open_history
from prefix_ledger.audit.report.page import summarise
from tests.support.jobs.generate_jobs import write_prompts
from tests.support.processes import run_cli, spawn_cli, wait_until

# It takes every pack for garbage, whatever the ledger says.
IGNORES_PROTECTION = """
import sys
if "gc" in sys.orig_argv:
    from prefix_ledger.gc.sweep import Sweep
    sweep = Sweep.run
    def run(self, **options):
        sweep(self, **options)
        self._folder.delete_packs([each.name for each in self._folder.objects() if each.name.startswith("c-")])
    Sweep.run = run
"""
ONLY_PRETENDS_TO_DELETE = """
import sys
if "gc" in sys.orig_argv:
    from prefix_ledger.stores.run_folder import RunFolder
    RunFolder.delete_packs = lambda self, packs: {}
"""


@pytest.fixture
def small(tmp_path):
    return ["drill", "--prompts", write_prompts(tmp_path / "p.jsonl", 3), "--store", tmp_path / "store"]


def patched(tmp_path, source):
    (tmp_path / "patch").mkdir()
    (tmp_path / "patch" / "sitecustomize.py").write_text(source)
    return {"PYTHONPATH": tmp_path / "patch"}


@pytest.fixture
def roles(sql, tcp_url, database):
    urls = {}
    for role in ("writer", "collector"):
        sql.execute(f"CREATE ROLE {database}_{role} LOGIN PASSWORD 'secret' IN ROLE prefix_ledger_{role}")
        urls[role] = make_conninfo(tcp_url, user=f"{database}_{role}", password="secret")
    return urls


def test_it_passes_under_the_least_roles_and_its_figures_match_the_log(small, roles, sql, tmp_path):
    done = run_cli(
        *small, "--max-tokens", 32, "--json", "--url", roles["writer"], "--collector-url", roles["collector"]
    )
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert (report["passed"], report["outputs_identical"], report["largest_logprob_difference"]) == (True, True, 0)
    with open_history(report["run"], roles["writer"], None) as history:
        totals = summarise(history)["totals"]
    assert totals["recovered"] == report["tokens_recovered"]
    assert 0 < totals["reused"] <= totals["saved"] - totals["lost"] == report["tokens"]
    assert (report["keys_leaked"], report["objects_leaked"], report["store"]) == (0, 0, (tmp_path / "store").as_uri())
    assert [path.name for path in (tmp_path / "store").rglob("*") if path.is_file() and path.stat().st_size] == [
        ".run"
    ] * 2

    def value(query):
        return sql.execute(query, [report["run"]]).fetchone()[0]

    assert value("SELECT count(*) FROM ledger.events WHERE run = %s AND type = 'restore'") >= 2
    assert value("SELECT count(*) FROM ledger.recoveries WHERE run = %s AND type = 'rejoin'") >= 1
    consumed = value("SELECT sum((answer ->> 'tokens')::int) FROM ledger.events WHERE run = %s AND type = 'consume'")
    assert report["tokens_recovered"] == consumed > 0
    assert report["keys_collected"] == value("SELECT count(*) FROM ledger.protection WHERE run = %s") > 0


@pytest.mark.slow
def test_it_fails_when_the_collector_ignores_protection(cli, small, tmp_path):
    done = cli(*small, "--max-tokens", 32, env=patched(tmp_path, IGNORES_PROTECTION))
    assert done.returncode == 1, done.stdout + done.stderr
    assert "calls started again from the prompt, although they had a prefix" in done.stdout
    assert "PASSED" not in done.stdout
    assert "-o report.html" in done.stdout


@pytest.mark.slow
def test_a_job_too_short_to_kill_and_a_leak_that_only_the_store_shows_both_fail(cli, small, tmp_path):
    done = cli(*small, "--max-tokens", 1, "--json", env=patched(tmp_path, ONLY_PRETENDS_TO_DELETE))
    report = json.loads(done.stdout)
    assert (done.returncode, report["outputs_identical"], report["kills"], report["keys_leaked"]) == (1, True, [], 0)
    too_short, nothing_shown, leak = report["failures"]
    assert "too short to kill" in too_short
    assert "no token was recovered" in nothing_shown
    assert f"{report['objects_leaked']} objects in the store" in leak


@pytest.mark.slow
def test_ctrl_c_leaves_no_process_and_nothing_protected(small, url, sql):
    with spawn_cli(*small, "--url", url, stderr=subprocess.PIPE) as drill:
        query = "SELECT run FROM ledger.runs WHERE run NOT LIKE '%unbroken' AND head IS NOT NULL"
        (run,) = wait_until(lambda: sql.execute(query).fetchone())
        drill.send_signal(signal.SIGINT)
        _, stderr = drill.communicate(timeout=120)
        assert (drill.returncode, "Traceback" in stderr) == (130, False), stderr
        wait_until(lambda: run not in subprocess.check_output(["ps", "-eww", "-o", "args"], text=True))
    assert sql.execute("SELECT count(*) FROM ledger.protection WHERE state = 'protected'").fetchone() == (0,)
