"""What an operator is told about the redo log, and about what a restart saved."""

from datetime import timedelta

import pytest

from prefix_ledger.audit.history.open_source import open_history
from prefix_ledger.audit.live import status
from prefix_ledger.audit.report.page import summarise
from prefix_ledger.audit.results import result_name
from prefix_ledger.audit.verify.verifier import verify
from prefix_ledger.core import once_format
from prefix_ledger.core.state import RunState
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.queries.collector import CollectionQueries
from tests.support.commands import Commands, entry
from tests.support.job import ask, generate
from tests.support.operations import login, operate, report, select, send, tuples
from tests.support.recorded_runs import amend, exported, rewrite, tamper

ONE, TWO, THREE = (Commands(launch=launch) for launch in (1, 2, 3))
REWARD = once_format.call_name("reward")


def generated(name, tokens, version=0, c=ONE):
    seal = c.seal(name, f"{name}/row", tokens=tokens, bytes=tokens, weight_version=version)
    return c.admit(name), c.begin(name, max_tokens=tokens), seal, c.complete(name)


def two_steps_past_a_save(url):
    """`a` and `b` are trained on and in the redo log, and `c` is in mid-call, at position 18."""
    send(url, ONE.start(redo=True), ONE.join(), *ONE.save())
    send(url, *generated("a", 100), ONE.retire("a"), *generated("b", 200, version=1), ONE.retire("b"))
    send(url, ONE.admit("c"), ONE.begin("c"), ONE.cut("c", "c/chunk", tokens=50, bytes=50, weight_version=2))


def figures(url, columns="tokens_recovered, tokens_reused, rollouts_reused"):
    return tuples(url, f"SELECT {columns} FROM ledger.recoveries ORDER BY position")


def drawn(url):
    with open_history("run", url, None) as history:
        return summarise(history)


@pytest.mark.parametrize(("complete", "under_way", "right"), [(6, 5, (160, 544, 11)), (3, 0, (0, 192, 3))])
def test_complete_rollouts_are_reused_although_the_client_never_consumes_them(job, url, complete, under_way, right):
    names = [f"r{number:02}" for number in range(complete + under_way)]
    shard, *rollouts = job.start(*names)
    for rollout in rollouts[:complete]:
        generate(ask(rollout, max_tokens=64), *range(64)).seal("length", complete=True)
    for rollout in rollouts[complete:]:
        generate(ask(rollout, max_tokens=64), *range(32))

    shard, *_ = job.crash(shard)
    for rollout in shard.rollouts(names):
        if not (call := ask(rollout, max_tokens=64)).done:
            generate(call, *range(call.remaining)).seal("length", complete=True)
    job.run.retire(names)
    assert figures(url) == [right]


def test_a_launch_that_makes_no_progress_has_reused_nothing(url):
    send(url, ONE.start(), ONE.join(), ONE.admit("r"), ONE.begin("r", max_tokens=4096), ONE.cut("r", "k", tokens=3158))
    send(url, *ONE.save(calls=[entry("r", 3158)]))
    for c in (TWO, THREE):
        send(url, c.restore(), c.consume("r", attempt=2))
    assert figures(url) == [(3158, 0, 0), (3158, 0, 0)]
    send(url, THREE.cut("r", "more", 3158, attempt=2))
    assert figures(url) == [(3158, 0, 0), (3158, 3158, 1)]


def test_the_share_and_the_time_agree_in_sql_status_and_the_report(url, sql):
    two_steps_past_a_save(url)
    send(url, ONE.restore(forward=True), TWO.retire("a"), TWO.retire("b"), TWO.begin("c", attempt=2, restart="why"))
    send(url, TWO.cut("c", "again", attempt=2, weight_version=2))
    tamper(sql, "UPDATE ledger_state.events SET at = '2026-01-01Z'::timestamptz + position * interval '5 min'")
    columns = "forward, tokens_lost, tokens_reused, tokens_since_save, share_reused, time_saved"
    assert figures(url, columns) == [(True, 0, 300, 350, pytest.approx(6 / 7), timedelta(minutes=10))]
    [crash] = drawn(url)["crashes"]
    assert [crash[name] for name in ("kept", "reused", "discarded", "seconds_saved")] == [350, 300, 50, 600]
    assert (
        "went forward from checkpoint 1; reused 300 tokens of 2 rollouts, 85% of the work since the save, "
        "about 10 min of generation"
    ) in operate(login(url, "auditor"), "status", "run").stdout


def test_status_and_the_metrics_give_the_redo_logs_size_and_warn_of_one_that_is_never_trimmed(url, monkeypatch):
    def measured():
        with Database(url) as database:
            usage = CollectionQueries(database, 1).usage()
        return usage.redo_rollouts, usage.redo_bytes

    two_steps_past_a_save(url)
    found = report(url, "status", "run")
    assert (found["redo_log"]["rollouts"], found["redo_log"]["bytes"]) == measured() == (2, 300)
    assert found["attention"] == []
    for limit, value in (("REDO_AGE", timedelta(0)), ("REDO_ROLLOUTS", 2)):
        with monkeypatch.context() as patch:
            patch.setattr(status, limit, value)
            assert "! no checkpoint has trimmed the redo log since" in operate(url, "status", "run").stdout
    monkeypatch.setattr(status, "REDO_AGE", timedelta(0))
    send(url, *ONE.save(2, [entry("c", 50)], weight_version=2))
    assert (report(url, "status", "run")["attention"], measured()) == ([], (0, 0))


def test_why_and_the_previews_know_the_redo_log(url):
    two_steps_past_a_save(url)
    assert "it is held by the redo log" in report(url, "why", "run", "a/row")["explanation"]
    assert "retired as trained at position 10" in report(url, "why", "run", "a")["explanation"]
    send(url, ONE.restore(forward=True), TWO.retire("a"))
    assert "came back from the redo log" in report(url, "why", "run", "b")["explanation"]
    assert "1 retired rollout, 100 B; 1 more to learn from again" in operate(url, "status", "run").stdout
    finished = operate(url, "finish", "run", "--yes")
    assert "empties the redo log (1)" in finished.stderr
    assert "frees 3 keys, 350 B" in finished.stderr
    assert report(url, "why", "run", "c")["reason"] == "finished"


def test_releasing_a_checkpoint_does_not_promise_what_the_redo_log_holds(url):
    send(url, ONE.start(redo=True), ONE.join(), *generated("a", 100), *ONE.save(1), *ONE.save(2), ONE.prepare())
    send(url, ONE.retire("a"))
    assert report(url, "release", "run", 1, "--yes")["frees"] == {"keys": 0, "bytes": 0}


def test_work_that_came_forward_is_not_abandoned_until_a_rollback_leaves_it_out(url):
    def abandoned(rollout):
        steps = report(url, "replay", "run", "--rollout", rollout)["history"]
        return [step["type"] for step in steps if step["abandoned"]]

    two_steps_past_a_save(url)
    send(url, ONE.restore(forward=True), TWO.join(), TWO.retire("a"), *TWO.save(2, weight_version=1))
    assert (abandoned("a"), abandoned("b"), abandoned("c")) == ([], [], [])
    assert "forward, out of the redo log, with 200 tokens" in operate(url, "replay", "run", "--rollout", "b").stdout
    assert "To learn from again: 1" in operate(url, "replay", "run").stdout
    send(url, TWO.restore())
    assert (abandoned("b"), abandoned("c")) == ([], ["begin", "cut", "restore"])
    assert figures(url, "forward, tokens_lost") == [(True, 0), (False, 50)]


def test_verify_and_violations_catch_a_ledger_that_forgets_its_redo_log(url, monkeypatch):
    two_steps_past_a_save(url)
    monkeypatch.setattr(RunState, "in_redo_log", lambda state, key: False)
    send(url, ONE.condemn("a/row"))
    monkeypatch.undo()
    assert "'a/row', which is protected by the redo log" in verify("run", url).faults[0].message
    assert tuples(url, "SELECT rule, key FROM ledger.violations") == [("condemned_in_redo_log", "a/row")]


def test_verify_refuses_going_forward_in_a_run_without_a_redo_log(url, tmp_path):
    send(url, ONE.start(redo=True), ONE.restore(forward=True))
    path = exported(url, tmp_path / "run.jsonl")
    assert verify(None, file=path).ok
    rewrite(path, lambda lines: amend(lines[0], "data", redo=False))
    assert verify(None, file=path).position == 2


def test_verify_reads_back_the_redo_log_and_rebuild_mends_it(url, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/row").write_bytes(b"12345")
    send(url, ONE.start(redo=True, store=tmp_path.as_uri()), ONE.admit("a"), ONE.begin("a"))
    send(url, ONE.seal("a", "row", bytes=5), ONE.retire("a"))
    assert verify("run", url, store=True).store.intact == 1
    select(url, "DELETE FROM ledger_state.redo_entries")
    assert verify("run", url).position == 5
    assert report(url, "rebuild", "run")["corrected"] == {"redo_entries": 1}
    (tmp_path / "run/row").unlink()
    assert [fault.check for fault in verify("run", url, store=True).faults] == ["store"]


def test_a_stored_result_is_not_shown_as_generation(url):
    def stored(call):
        return ONE.begin("r", call=call), ONE.seal("r", call, call=call, tokens=0)

    assert (result_name(REWARD), result_name("reward")) == ("reward", None)
    send(url, ONE.start(), ONE.join(), ONE.admit("r"), ONE.begin("r"), ONE.seal("r", "row"), *stored(REWARD))
    send(url, *ONE.save(), *stored(once_format.call_name("tool")), ONE.restore())
    send(url, TWO.consume("r", attempt=2), TWO.consume("r", attempt=2, call=REWARD))
    assert figures(url, "calls_recovered, calls_lost") == [(1, 0)]
    found = report(url, "status", "run")
    assert (found["calls"]["sealed"]["calls"], found["results"]) == (1, 1)
    found = report(url, "why", "run", "r")
    assert ([call["call"] for call in found["calls"]], found["results"]) == (["c"], ["reward"])
    send(url, TWO.complete("r", ["c", REWARD], attempt=2))
    story = operate(url, "replay", "run", "--rollout", "r").stdout
    assert ("the result 'reward' is stored" in story, "1 call and 1 result" in story) == (True, True)
