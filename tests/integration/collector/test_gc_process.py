"""The collector as a process: killed, signalled, in company, through outages, and as operators see it."""

import json
import re
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection

import psycopg
import pytest
from prometheus_client.parser import text_string_to_metric_families
from psycopg.sql import SQL, Identifier

from prefix_ledger.gc import Collector
from prefix_ledger.stores.directory import DirectoryStore
from tests.support.jobs.collected_job import jobs, pack_file
from tests.support.processes import ROOT, run, spawn, spawn_cli, wait_until
from tests.support.tools import tool

DEPLOY = ROOT / "examples" / "deploy"

# The real program, which signals itself on reaching a stage.
SIGNALLED = """
import os, sys, time
from prefix_ledger.cli.main import main
from prefix_ledger.postgres.write.journal import Journal
from prefix_ledger.stores.directory import DirectoryStore

_, stage, number, *arguments = sys.argv
apply, delete = Journal.apply, DirectoryStore.delete

def reach(name):
    if name == stage:
        os.kill(os.getpid(), int(number))
        time.sleep(3600)  # as in a store that hangs

Journal.apply = lambda self, commands: reach(commands[0]["op"]) or apply(self, commands)
DirectoryStore.delete = lambda self, names: reach("delete") or delete(self, names)
sys.argv[1:] = arguments
main()
"""


@pytest.fixture
def start(url, tmp_path):
    with jobs(url, tmp_path / "store") as start:
        yield start


@contextmanager
def watching_process(url, tmp_path, *options):
    """Gives the process, and a function that reads its log so far."""
    path = tmp_path / "log"
    arguments = ["gc", "--watch", "--interval", "50ms", *options]
    with (
        path.open("w") as log,
        spawn_cli(*arguments, env={"PREFIX_LEDGER_URL": url}, stderr=log, stdout=subprocess.PIPE) as process,
    ):
        yield (
            process,
            lambda event: [
                record for record in map(json.loads, path.read_text().split("\n")[:-1]) if record["event"] == event
            ],
        )


@contextmanager
def watching_thread(url, **options):
    stop, reports = threading.Event(), []
    with Collector(url) as collector:
        options["on_report"] = reports.append
        thread = threading.Thread(target=collector.watch, args=[stop, 0.02], kwargs=options)
        thread.start()
        try:
            yield reports
        finally:
            stop.set()
            thread.join()


def scrape(port):
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    return {
        " ".join([sample.name.removeprefix("prefix_ledger_"), *sorted(sample.labels.values())]): sample.value
        for family in families
        for sample in family.samples
    }


@pytest.mark.parametrize("stage", ["condemn", "delete", "deleted"])
def test_a_pass_killed_at_any_stage_is_finished_by_the_next(start, url, stage):
    for kind in ("packed", "plain"):
        job = start(kind)
        needed = job.pack(1)
        job.running(needed)
        keys = job.garbage(job.pack(3) if kind == "packed" else job.files("a", "b"))
        killed = run(sys.executable, "-c", SIGNALLED, stage, signal.SIGKILL.value, "gc", kind, "--url", url)
        assert killed.returncode == -signal.SIGKILL
        assert {job.states()[key] for key in keys} == {"collectable" if stage == "condemn" else "condemned"}
        assert (len(job.stored()) == 1) == (stage == "deleted")

        with Collector(url) as collector:
            (report,) = collector.collect(kind)
        assert (report.keys_freed, report.problems) == (len(keys), {})
        assert job.states() == {**dict.fromkeys(keys, "deleted"), needed[0]: "protected"}
        assert job.stored() == {pack_file(needed[0])}


def test_a_signal_ends_a_pass_that_hangs_in_the_store(start, url):
    start().garbage(["a"])
    done = run(sys.executable, "-c", SIGNALLED, "delete", signal.SIGINT.value, "gc", "--json", "--url", url)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout)["runs"][0]["interrupted"]


def test_a_signal_ends_the_wait_for_a_database_that_never_answers():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(120)
        url = f"postgresql://u@127.0.0.1:{silent.getsockname()[1]}/db?connect_timeout=3600"
        with spawn_cli("gc", "--watch", "--url", url, stderr=subprocess.PIPE) as process, silent.accept()[0]:
            process.terminate()
            assert process.wait(60) == 0
            assert "Traceback" not in process.stderr.read()


def test_three_collectors_beside_a_job(start, url, sql):
    job = start()
    needed = []
    with ExitStack() as stack:
        command = [sys.executable, "-m", "prefix_ledger.cli", "gc", "--watch", "--interval", "0.01", "--url", url]
        pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        collectors = [stack.enter_context(spawn(*command, **pipes)) for _ in range(3)]
        for process in collectors:
            assert json.loads(process.stderr.readline())["event"] == "started"
        for turn in range(15):
            needed += job.pack(1, "terminal")
            job.sealed([*job.pack(20), *job.files(f"{turn}/a", f"{turn}/b")], needed[-1])
            job.pack(2)
            job.join()
        wait_until(lambda: job.stored() == set(map(pack_file, needed)))
        wait_until(lambda: set(job.states().values()) == {"deleted", "protected"})
        for process in collectors:
            process.terminate()
        for process in collectors:
            log = process.communicate(timeout=60)[1]
            assert process.returncode == 0
            assert {json.loads(line)["level"] for line in log.splitlines()} == {"info"}
    assert len(job.states()) == 15 * 25
    assert sql.execute("SELECT FROM ledger.events WHERE type = 'refused'").rowcount == 0


def test_watching_outlives_the_database_and_the_store(start, url, postgres_server, database, tmp_path):
    job = start()
    with psycopg.connect(postgres_server.url("postgres"), autocommit=True) as admin:

        def allow_connections(allowed):
            admin.execute(SQL("ALTER DATABASE {} ALLOW_CONNECTIONS {}").format(Identifier(database), allowed))
            admin.execute(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s AND NOT %s",
                [database, allowed],
            )

        allow_connections(False)
        with watching_process(url, tmp_path, "--metrics-port", "0") as (process, logged):
            wait_until(lambda: logged("waiting"))
            port = logged("serving_metrics")[0]["port"]
            assert scrape(port) == {"gc_database_up": 0}
            allow_connections(True)
            job.garbage(job.files("a"))
            wait_until(lambda: job.states() == {"a": "deleted"})

            allow_connections(False)
            wait_until(lambda: len(logged("waiting")) == 2)
            job.files("b")
            away = job.path.rename(tmp_path / "away")
            allow_connections(True)
            job.garbage(["b"])
            wait_until(lambda: scrape(port).get("gc_problems r wrong_store"))
            assert job.states()["b"] == "collectable"
            away.rename(job.path)
            wait_until(lambda: job.states()["b"] == "deleted" and not scrape(port)["gc_problems r wrong_store"])

            process.terminate()
            assert process.communicate(timeout=60)[0] == "r: freed 1 key, 10 B\n" * 2
            assert (process.returncode, len(logged("resumed")), len(logged("stopped"))) == (0, 2, 1)


def test_metrics_and_logs_with_hostile_names(start, url, sql, tmp_path):
    job = start()
    hostile = 'x"} 1\u2028\u202e{"level": "info"}%s'
    job.files(f"{hostile}/inside")
    job.garbage([hostile, *job.files("a", "b")])
    job.running(job.files("running"))
    job.sealed(job.files("1", "2", "3"), "missing")
    job.checkpoint()
    job.send("prepare", weight_version=0)
    with watching_process(url, tmp_path, "--metrics-port", "0") as (_, logged):
        (served,) = wait_until(lambda: logged("serving_metrics"))
        assert served["host"] == "127.0.0.1"
        wait_until(lambda: scrape(served["port"]).get("gc_passes_total r", 0) >= 3)
        metrics = scrape(served["port"])
        expected = {
            "gc_database_up": 1,
            "gc_freed_keys_total r": 2,
            "gc_freed_bytes_total r": 20,
            "gc_backlog_keys r": 4,
            "gc_backlog_bytes r": 40,
            "gc_problems r terminal_missing": 3,
            "gc_problems delete_failed r": 1,
            "keys protected r": 2,
            "bytes collectable r": 30,
            "bytes condemned r": 10,
        }
        assert {name: metrics[name] for name in expected} == expected
        assert metrics["gc_errors_total delete_failed r"] >= 3
        ages = [metrics[f"{name}_age_seconds r"] for name in ("gc_oldest_collectable", "head", "open_checkpoint")]
        assert ages[0] > ages[1] > ages[2] > 0
        used_by_alerts = set(re.findall(r"prefix_ledger_(\w+)", (DEPLOY / "alerts.yml").read_text()))
        assert used_by_alerts <= {name.split()[0] for name in metrics}

        (record,) = logged("pass")  # the later passes changed nothing
        assert (record["level"], record["run"]) == ("error", "r")
        assert repr(hostile) in record["problems"]["delete_failed"]["message"]
        assert (tmp_path / "log").read_text().isascii()
        assert sql.execute("SELECT error FROM ledger.collectors").fetchone()[0].isprintable()

        sql.execute("UPDATE ledger_state.runs SET mode = 'archived'")
        wait_until(lambda: not any(name.startswith(("gc_problems", "head", "keys")) for name in scrape(served["port"])))


def test_a_store_that_hangs_delays_no_other_run(start, url, monkeypatch):
    hanging, good = start("a-hanging"), start("b-good")
    hanging.garbage(hanging.files("a"))
    woken, delete = threading.Event(), DirectoryStore.delete

    def hang_in_one(self, names):
        if "a-hanging" in str(self):
            woken.wait()
        return delete(self, names)

    monkeypatch.setattr(DirectoryStore, "delete", hang_in_one)
    with watching_thread(url):
        for key in "abc":
            good.garbage(good.files(key))
            wait_until(lambda: not good.stored())
        assert hanging.stored() == {"a"}
        woken.set()
        wait_until(lambda: not hanging.stored())


def test_a_locked_run_delays_no_other_run(start, url, sql):
    locked, good = start("a-locked"), start("b-good")
    locked.garbage(locked.files("a"))
    waiting = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'"
    with ExitStack() as lock:
        lock.enter_context(locked.journal.locked(locked.name))
        with watching_thread(url) as reports:
            wait_until(lambda: sql.execute(waiting).fetchall())
            good.garbage(good.files("b"))
            wait_until(lambda: not good.stored())
            assert "a-locked" not in {report.run for report in reports}  # its first pass still waits
            lock.close()
            wait_until(lambda: not locked.stored())


def test_watching_waits_for_its_run_and_lists_seldom_but_again(start, url, monkeypatch):
    listings, listing = [], DirectoryStore.list
    monkeypatch.setattr(DirectoryStore, "list", lambda self: listings.append(self) or listing(self))
    with watching_thread(url, run="r") as reports:
        job = start()
        wait_until(lambda: len(reports) >= 20)
        assert 1 <= len(listings) <= 10
        job.pack(1)
        job.send("finish")
        wait_until(lambda: not job.stored())
        job.pack(1)  # a zombie
        wait_until(lambda: not job.stored())


def test_one_pass_prints_its_result_and_exits_by_the_worst_problem(start, cli, tmp_path):
    good = start("good")
    good.garbage(good.files("a", "b"))
    start("storeless", store=None)
    planned = cli("gc", "--dry-run", "--json")
    assert (planned.returncode, json.loads(planned.stdout)["keys_freed"], len(good.stored())) == (0, 2, 2)

    start("faulty").sealed(["chunk"], "missing")
    done = cli("gc")
    assert done.returncode == 1
    assert [re.split(r"  +", line) for line in done.stdout.splitlines()[1:]] == [
        ["faulty", "0", "0 B", "1 terminal_missing", "terminal_missing"],
        ["good", "2", "20 B", "-"],
        ["storeless", "0", "0 B", "-", "left alone: no_store"],
    ]
    assert "'missing'" in done.stderr

    (tmp_path / "file").touch()
    start("unreachable", store=tmp_path / "file" / "store", mark=False)
    good.garbage(good.files("c"))
    done = cli("gc", "--min-age", "10m", "--json")
    assert (done.returncode, json.loads(done.stdout)["runs"][1]["kept"]) == (3, {"min_age": 1})


def test_wrong_usage_names_its_cause(start, cli, tmp_path):
    start("grpo-7b")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, code, words in [
            (["--min-age", "soon"], 2, "--min-age takes a time"),
            (["--metrics-port", "9"], 2, "needs --watch"),
            (["--watch", "--metrics-port", taken.getsockname()[1]], 2, "cannot serve metrics"),
            (["grpo-7"], 1, "grpo-7b"),
            (["--url", f"host={tmp_path} password=hunter2"], 3, "cannot reach"),
        ]:
            done = cli("gc", *arguments)
            assert (done.returncode, words in done.stderr) == (code, True), done.stderr
            assert not re.search("Traceback|hunter2", done.stderr)


@pytest.mark.peers
@pytest.mark.parametrize(("verb", "file"), [("check", "alerts.yml"), ("test", "alerts_test.yml")])
def test_promtool_accepts_the_alert_rules(verb, file):
    done = run(tool("promtool"), verb, "rules", DEPLOY / file)
    assert done.returncode == 0, done.stdout + done.stderr
