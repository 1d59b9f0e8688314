"""What an operator is told about the redo log, and about what a restart saved."""

from datetime import timedelta

import pytest

from prefix_ledger.audit.history.open_source import open_history
from prefix_ledger.audit.live import status
from prefix_ledger.audit.report.page import summarise
from prefix_ledger.audit.verify.verifier import verify
from prefix_ledger.core import once_format
from prefix_ledger.core.once_format import result_name
from prefix_ledger.core.rules import checks
from prefix_ledger.core.state import RunState
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.queries.collector import CollectionQueries
from tests.support.commands import Commands, entry
from tests.support.job import ask, generate
from tests.support.operations import login, operate, report, select, send, tuples
from tests.support.recorded_runs import amend, exported, rewrite, tamper

ONE, TWO, THREE = (Commands(launch=launch) for launch in (1, 2, 3))
SKETCH = "c2tldGNo" * 400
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


def test_status_counts_the_saved_calls_of_retired_rollouts(url, monkeypatch):
    auditor = login(url, "auditor")
    two_steps_past_a_save(url)
    assert report(auditor, "status", "run")["redo_log"]["sealed"] == {"calls": 2, "tokens": 300}
    assert "2 sealed (300 tokens) saved in the redo log; live: 1 running (50" in operate(url, "status", "run").stdout
    send(url, ONE.seal("c", "first", 50, 60, weight_version=2), ONE.supersede("c", carry=False))
    send(url, ONE.begin("c", attempt=2))
    send(url, ONE.seal("c", "second", tokens=7, attempt=2), ONE.complete("c", attempt=2), ONE.retire("c"))
    assert "3 sealed (307 tokens) saved in the redo log; none live" in operate(url, "status", "run").stdout
    monkeypatch.setattr(status, "_REDO_ROLLOUTS_MEASURED", 2)
    assert "3 sealed saved in the redo log" in operate(url, "status", "run").stdout


def test_a_token_that_outlives_many_crashes_is_reused_once(url):
    send(url, ONE.start(redo=True), ONE.join(), ONE.admit("r"), ONE.begin("r"), ONE.cut("r", "k0", tokens=10))
    send(url, ONE.join(), ONE.consume("r", attempt=2), ONE.cut("r", "k1", 10, 10, attempt=2))
    for attempt, c in enumerate((TWO, THREE), 3):
        cut = c.cut("r", f"k{attempt}", 10 * (attempt - 1), 10, attempt=attempt)
        send(url, c.restore(forward=True), c.consume("r", attempt=attempt), cut)
    assert drawn(url)["totals"] == {"count": 3, "saved": 40, "reused": 30, "recovered": 60, "lost": 0}


@pytest.mark.parametrize(
    ("noted", "reason"),
    [
        ({"kind": "code", "modules": ["a", "b.c"]}, "the program's code had changed in a, b.c"),
        ({"kind": "asked", "modules": 7}, "forward=False was given"),
        ({"kind": ["code"]}, None),
        ("code", None),
    ],
)
def test_the_reason_for_a_rollback_is_in_status_and_the_report(url, noted, reason):
    send(url, ONE.start(), ONE.restore(from_scratch=True, meta={"prefix_ledger.rollback": noted}))
    assert report(url, "status", "run")["last_restore"]["rollback_reason"] == reason
    assert (f"rolled back to the start, because {reason};" in operate(url, "status", "run").stdout) == bool(reason)
    assert drawn(url)["crashes"][0]["why_back"] == reason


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


def departed(url):
    """After `two_steps_past_a_save`, launch 2 learns from `a` again, and ends the redo at position 22."""
    two_steps_past_a_save(url)
    send(url, ONE.restore(forward=True), TWO.join(), TWO.retire("a", evidence={"sketch": SKETCH, "drift": 0.02}))
    send(url, TWO.end_redo(1, reason="the weights differ", evidence={"drift": 0.75}))


def test_the_drift_and_the_end_of_the_redo_are_in_sql_status_and_the_report(url):
    departed(url)
    send(url, TWO.retire("b", evidence={"drift": 0.5}), TWO.end_redo(1, reason="said twice"))
    auditor, columns = login(url, "auditor"), "launch, position, drift, ended_redo, reason, weight_version"
    assert tuples(auditor, f"SELECT {columns} FROM ledger.drift ORDER BY position") == [
        (2, 21, 0.02, False, None, None),
        (2, 22, 0.75, True, "the weights differ", 1),
        (2, 23, 0.5, False, None, None),
    ]
    found, end = report(auditor, "status", "run"), {"position": 22, "weight_version": 1, "reason": "the weights differ"}
    assert found["drift"] == {"latest": 0.5, "highest": 0.75}
    assert found["redo_end"] == {**end, "at": found["redo_end"]["at"], "tokens_forgotten": 50}
    text = operate(auditor, "status", "run").stdout
    assert "0.5 at the last step, 0.75 at most" in text
    assert "at weight version 1, giving up 50 later tokens: the weights differ" in text
    [crash] = drawn(url)["crashes"]
    assert [crash[name] for name in ("highest_drift", "redo_end", "reused", "discarded")] == [0.75, end, 300, 50]

    send(url, TWO.restore(forward=True))
    found = report(url, "status", "run")
    assert (found["drift"], found["redo_end"]) == (None, None)


def test_evidence_of_any_shape_breaks_no_reader(url):
    send(url, ONE.start(redo=True), ONE.restore(forward=True))
    for number, drift in enumerate(["high", None, True, [1], 10**400]):
        send(url, TWO.admit(f"r{number}"), TWO.retire(f"r{number}", evidence={"drift": drift}))
    assert tuples(url, "SELECT drift FROM ledger.drift") == [(1e308,)]
    assert "1e+308 at most" in operate(url, "status", "run").stdout
    assert drawn(url)["crashes"][0]["highest_drift"] == 1e308


def test_why_replay_and_events_tell_of_the_end_of_the_redo_without_the_sketch(url):
    departed(url)
    send(url, TWO.withdraw("c", attempt=3), TWO.condemn("c/chunk"))
    why = report(url, "why", "run", "c/chunk")["explanation"]
    assert "the redo ended before the weights that made it were rebuilt (end_redo at position 22)" in why
    assert "was withdrawn at position 23, in launch 2" in report(url, "why", "run", "c")["explanation"]
    steps = report(url, "replay", "run", "--rollout", "c")["history"]
    assert [(step["type"], step["attempt"], step["what"]) for step in steps[-3:-1]] == [
        ("end_redo", 3, "forgets 1 call from after weights 1: the weights differ"),
        ("withdraw", 3, "its calls are forgotten, and its name is free again"),
    ]
    events = operate(url, "events", "run").stdout
    assert "outcome=trained drift=0.02" in events
    assert SKETCH[:16] not in events + operate(url, "replay", "run", "--rollout", "a").stdout
    assert SKETCH in operate(url, "events", "run", "--json").stdout


@pytest.mark.parametrize("forgotten", [{}, {"b": ["c"], "c": ["c"]}], ids=["too little", "too much"])
def test_verify_works_out_for_itself_what_the_end_of_a_redo_forgets(url, tmp_path, forgotten):
    departed(url)
    path = exported(url, tmp_path / "run.jsonl")
    assert verify(None, file=path).ok
    rewrite(path, lambda lines: amend(lines[21], "answer", forgotten=forgotten))
    assert [(fault.position, fault.check) for fault in verify(None, file=path).faults] == [(22, "rule")]


def test_verify_refuses_a_withdrawal_while_a_checkpoint_is_open(url, monkeypatch):
    monkeypatch.setattr(checks, "no_open_checkpoint", lambda state: None)
    send(url, ONE.start(), ONE.admit("r"), ONE.prepare(), ONE.withdraw("r"))
    assert "withdraws 'r' while checkpoint 1 is open" in verify("run", url).faults[0].message


@pytest.mark.parametrize(("fragments_before", "reused"), [([], 0), (["s0"], 100), (["s0", "s1"], 200)])
def test_a_rollback_undoes_the_end_of_the_redo_for_the_rollouts_that_were_captured_before_it(
    url, fragments_before, reused
):
    send(url, ONE.start(["s0", "s1"], redo=True))
    for shard in ("s0", "s1"):
        send(url, ONE.admit(shard, shard), *generated(shard, 100, version=1)[1:])
    send(url, ONE.restore(forward=True), TWO.join("s0"), TWO.join("s1"), TWO.prepare(1))
    later = [TWO.fragment(shard=shard) for shard in ("s0", "s1") if shard not in fragments_before]
    send(url, *(TWO.fragment(shard=shard) for shard in fragments_before), TWO.end_redo(0), *later, TWO.commit())
    send(url, TWO.restore(), THREE.retire("s0"), THREE.retire("s1"))
    assert figures(url, "tokens_reused")[-1] == (reused,) == (drawn(url)["crashes"][-1]["reused"],)


def test_a_completion_that_a_rollback_left_out_does_not_count_as_reuse(url):
    send(url, ONE.start(redo=True), *generated("r", 100, version=1), ONE.restore(forward=True), TWO.join(), *TWO.save())
    send(url, TWO.restore(), THREE.begin("r", attempt=2), THREE.cut("r", "anew", attempt=2))
    send(url, THREE.restore(forward=True), Commands(launch=4).retire("r", outcome="dropped"))
    assert figures(url, "tokens_reused") == [(0,), (0,), (0,)]
