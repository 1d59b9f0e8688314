"""Going forward from a redo log, as stories. The state machine covers how they combine."""

import psycopg
import pytest

from tests.support.commands import accepted, entry
from tests.support.journals import Run, journal_on


class RedoRun(Run):
    def generated(self, rollout, version=0, shard="s0"):
        """A complete rollout whose one call is sealed under the key `rollout.upper()`."""
        seal = self.seal(rollout, rollout.upper(), weight_version=version)
        self.ok(self.admit(rollout, shard), self.begin(rollout), seal, self.complete(rollout))

    def trained(self, rollout, version=0, shard="s0", **retire):
        self.generated(rollout, version, shard)
        self.ok(self.retire(rollout, **retire))

    def order(self):
        return [rollout for _, rollout in self.view("redo", "position, rollout")]


@pytest.fixture(scope="module")
def new_run(module_url):
    with journal_on(module_url) as journal, psycopg.connect(module_url, autocommit=True) as sql:
        yield lambda *shards, **start: RedoRun(journal, sql, shards or ["s0"], **{"redo": True, "keep": 1, **start})


@pytest.fixture
def r(new_run):
    return new_run()


def test_all_the_work_since_the_head_comes_forward(r):
    r.trained("before")
    r.ok(*r.save(weight_version=1, label="step-1", meta={"step": 1}))
    r.trained("b", version=1, batch=7)
    r.generating("a")
    r.ok(r.retire("a", outcome="dropped"))
    r.generating("live")
    r.ok(r.begin("live", call="empty"))
    r.no("rollout_retired", r.admit("b"))
    assert r.view("runs", "redo, went_forward, redo_rollouts") == [(True, False, 2)]

    answer = r.relaunch(forward=True, label="step-1", meta={"model": "m"})
    saved = {"checkpoint": 1, "weight_version": 1, "meta": {"step": 1}, "label": "step-1"}
    assert answer == {"ok": True, "launch": 2, "shards": ["s0"], "forward": True, **saved}
    assert r.view("rollouts", "rollout, attempt, complete") == [("a", 2, False), ("b", 1, True), ("live", 2, False)]
    assert r.calls() == [("a", "c", "offered", 4), ("b", "c", "sealed", 10), ("live", "c", "offered", 4)]
    assert [row[1:] for row in r.view("redo", "position, rollout, outcome, batch")] == [
        ("b", "trained", 7),
        ("a", "dropped", None),
    ]
    assert r.view("runs", "redo, went_forward, redo_rollouts") == [(True, True, 0)]
    assert r.ok(r.consume("a", attempt=2))["keys"] == ["a0"]
    r.no("rollout_retired", r.admit("before"))
    r.no("stale_launch", r.admit("zombie", launch=1))


def test_it_needs_no_head_and_reaches_back_to_the_last_fresh_start(r):
    r.trained("given-up")
    r.relaunch(from_scratch=True)
    r.trained("kept")
    assert r.relaunch(forward=True)["checkpoint"] is None
    assert r.order() == ["kept"]
    assert r.keys() == {"GIVEN-UP": "collectable", "KEPT": "protected"}


@pytest.mark.parametrize("keys", [1, 70], ids=["a small condemn", "a large one"])
def test_the_redo_log_protects_until_a_checkpoint_that_learned_from_it_commits(r, keys):
    chunks = [f"p#{number}" for number in range(keys)]
    r.ok(r.admit("a"), r.begin("a"), *(r.cut("a", key, offset, 1) for offset, key in enumerate(chunks)), r.retire("a"))
    r.ok(r.prepare(), r.abort(), r.prepare())
    r.trained("after-prepare")
    assert r.ok(r.condemn(*chunks))["kept"] == chunks
    assert set(r.keys("reason").values()) == {"redo_log"}
    assert r.view("storage", "holder, checkpoint, keys") == sorted([("redo_log", None, keys), ("redo_log", None, 1)])

    r.ok(r.fragment(2), r.commit(2))
    assert r.ok(r.condemn(*chunks, "AFTER-PREPARE"))["kept"] == ["AFTER-PREPARE"]
    assert set(r.view("protection", "kind, state, reason")) == {
        ("chunk", "condemned", "retired"),
        ("terminal", "protected", "redo_log"),
    }


def test_the_redo_log_does_not_keep_what_a_rollout_had_already_let_go(r):
    r.generating("a")
    r.ok(r.seal("a", "A", prefix=4), r.retire("a"))
    r.relaunch(forward=True)
    assert r.keys() == {"a0": "collectable", "A": "protected"}


@pytest.mark.parametrize("ending", ["finish", "restore"])
def test_finishing_or_rolling_back_empties_it(r, ending):
    r.ok(*r.save())
    r.trained("came-back")
    r.relaunch(forward=True)
    r.trained("in-the-log")
    r.ok(getattr(r, ending)())
    assert set(r.keys().values()) == {"collectable"}
    assert (r.order(), r.view("runs", "redo_rollouts")) == ([], [(0,)])


def test_why_a_run_cannot_go_forward(new_run, r):
    plain = new_run(redo=False)
    plain.ok(plain.finish())
    plain.no("checkpoint_unavailable", plain.restore(forward=True, checkpoint=1))
    assert plain.no("forward_unavailable", plain.restore(forward=True))["why"] == "no_redo"

    r.ok(*r.save(1, label="same"), r.pin(1), *r.save(2, label="same"))
    assert r.no("forward_unavailable", r.restore(forward=True, checkpoint=1))["why"] == "not_head"
    r.ok(r.admit("not-fenced"))
    assert r.relaunch(forward=True, label="same")["checkpoint"] == 2
    r.ok(r.finish())
    assert r.no("forward_unavailable", r.restore(forward=True, checkpoint=1))["why"] == "finished"


def test_a_second_crash_keeps_the_order_and_a_rollout_made_afresh_loses_its_place(r):
    for batch, name in enumerate("abc"):
        r.trained(name, batch=batch)
    r.relaunch(forward=True)
    r.ok(r.supersede("a", carry=False), r.supersede("b"))
    assert r.order() == ["b", "c"]
    r.ok(r.retire("c", outcome="dropped", batch=8), r.retire("a", batch=9))
    r.relaunch(forward=True)
    assert r.order() == ["b", "c", "a"]
    assert r.view("redo", "rollout, outcome, batch") == [("a", "trained", 9), ("b", "trained", 1), ("c", "trained", 2)]


@pytest.mark.parametrize("captured_by", ["fragment", "retire"])
def test_a_checkpoint_in_mid_redo_holds_no_tokens_from_later_weights(r, captured_by):
    for version, name in enumerate("abc"):
        r.trained(name, version)
    r.relaunch(forward=True)
    r.ok(r.retire("a"), r.prepare(1))
    if captured_by == "retire":
        r.ok(r.retire("b"), r.retire("c"))
    r.ok(r.fragment(), r.commit())
    r.relaunch(forward=True)
    assert (r.order(), r.keys()) == (["b", "c"], {"A": "collectable", "B": "protected", "C": "protected"})

    r.relaunch()
    assert r.view("rollouts", "rollout, attempt, complete") == [("b", 1, True), ("c", 2, False)]
    assert (r.calls(), r.keys()["C"]) == ([("b", "c", "sealed", 10)], "collectable")


def test_only_payloads_that_came_forward_may_be_newer_than_a_prepare(r):
    r.ok(r.admit("a"), r.begin("a"), r.cut("a", "old", weight_version=5))
    r.relaunch(forward=True)
    r.ok(r.consume("a", attempt=2, weight_version=5), r.prepare(1), r.fragment(calls=[entry("a", 4, attempt=2)]))
    r.ok(r.commit(), r.cut("a", "new", 4, attempt=2, weight_version=5))
    assert r.no("weights_regressed", r.prepare(2)) == {"expected": 5, "actual": 2}


def test_the_current_shards_stay_and_take_in_the_rollouts_of_those_that_left(new_run):
    r = new_run("s0", "s1")
    state = {"key": "state", "digest": "0" * 64}
    r.ok(r.prepare(), r.fragment(shard="s0"), r.fragment(shard="s1", state=state), r.commit())
    r.trained("homeless", shard="s0")
    r.trained("at-home", shard="s1")
    r.ok(r.reshard(["s1", "a", "Z"]), r.prepare())
    answer = r.ok(r.restore(forward=True))
    assert (answer["shards"], r.checkpoints()) == (["Z", "a", "s1"], ["committed", "aborted"])
    assert r.view("rollouts", "rollout, shard") == [("at-home", "s1"), ("homeless", "Z")]
    assert r.ok(r.join("s1", launch=2)) == {"ok": True, "incarnation": 1, "state": state, "checkpoint": 1}


def test_ending_the_redo_forgets_the_calls_that_came_forward_from_later_weights(r):
    r.trained("a", version=0)
    r.trained("b", version=1)
    r.ok(r.admit("c"), r.begin("c", call="turn"), r.seal("c", "C0", call="turn"), r.begin("c"))
    r.ok(r.cut("c", "C1"), r.cut("c", "C2", 4, weight_version=2))
    r.relaunch(forward=True)
    r.ok(r.admit("d"), r.begin("d"), r.cut("d", "D", weight_version=1))
    r.no("stale_launch", r.end_redo(launch=1))

    answer = r.ok(r.end_redo(reason="the weights differ"))
    assert answer == {"ok": True, "rollouts": 2, "tokens": 18, "forgotten": {"b": ["c"], "c": ["c"]}}
    assert {key for key, state in r.keys().items() if state == "protected"} == {"A", "C0", "D"}
    rollouts = [("a", 1, True), ("b", 2, False), ("c", 3, False), ("d", 1, False)]
    assert (r.view("rollouts", "rollout, attempt, complete"), r.order()) == (rollouts, [])

    assert r.ok(r.end_redo())["rollouts"] == 0
    assert r.view("rollouts", "rollout, attempt, complete") == rollouts
    r.ok(r.begin("b", attempt=2), r.consume("c", call="turn", attempt=3))


def test_a_call_that_this_launch_carried_on_goes_whole(r):
    r.ok(r.admit("a"), r.begin("a"), r.cut("a", "old", weight_version=2))
    r.relaunch(forward=True)
    r.ok(r.consume("a", attempt=2, weight_version=2))
    accepted(r.journal, r.cut("a", "new", 4, attempt=2, weight_version=2), r.end_redo(1), r.begin("a", attempt=3))
    assert r.keys() == {"old": "collectable", "new": "collectable"}


def test_ending_the_redo_changes_nothing_in_a_launch_that_did_not_go_forward(r):
    r.generated("a", version=3)
    r.ok(*r.save(weight_version=3))
    r.relaunch()
    assert r.ok(r.end_redo(unversioned={"after": 0, "up_to": 3}))["rollouts"] == 0
    assert (r.attempts(), r.keys()) == ({"a": 1}, {"A": "protected"})


def test_a_payload_with_no_weight_version_is_judged_by_when_it_was_recorded(r):
    r.generated("early")
    r.generating("straddling")
    [(after,)] = r.view("runs", "position")
    r.ok(r.cut("straddling", "more", 4))
    r.generated("late")
    r.generated("versioned", version=1)
    r.ok(r.admit("result"), r.begin("result"), r.seal("result", "R", tokens=0))
    r.relaunch(forward=True)
    r.generated("new")
    answer = r.ok(r.end_redo(1, unversioned={"after": after, "up_to": 0}))
    assert answer["forgotten"] == {"late": ["c"], "straddling": ["c"]}
    assert r.no("invalid", r.end_redo(unversioned={"after": 1})) == {"field": "unversioned.up_to"}


def test_after_the_redo_has_ended_a_second_crash_gives_the_new_order(r):
    for batch, name in enumerate("abcd"):
        r.trained(name, batch=batch)
    r.relaunch(forward=True)
    r.ok(r.retire("a", batch=0))
    accepted(r.journal, r.end_redo(1), r.retire("d", batch=1), r.retire("c", batch=1, outcome="dropped"))
    r.ok(r.retire("b", batch=2))
    r.relaunch(forward=True)
    assert [row[1:] for row in r.view("redo", "position, rollout, outcome, batch")] == [
        ("a", "trained", 0),
        ("d", "trained", 1),
        ("c", "dropped", 1),
        ("b", "trained", 2),
    ]


def test_evidence_is_only_recorded(r):
    evidence = {"digest": "ab", "drift": 0.25}
    r.trained("a", evidence=evidence)
    r.ok(r.end_redo(evidence=evidence), r.prepare(evidence=evidence))
    recorded = [
        (op, data["evidence"]) for _, op, data in r.view("events", "position, type, data") if "evidence" in data
    ]
    assert recorded == [("retire", evidence), ("end_redo", evidence), ("prepare", evidence)]


def test_a_withdrawn_rollout_is_not_retired_and_does_not_come_forward(r):
    r.trained("a")
    r.generating("b")
    r.relaunch(forward=True)
    r.no("stale_attempt", r.withdraw("b"))
    r.ok(r.withdraw("a"), r.withdraw("b", attempt=2))
    r.no("unknown_rollout", r.withdraw("a"))
    assert (r.attempts(), r.order(), set(r.keys().values())) == ({}, [], {"collectable"})
    accepted(r.journal, r.admit("a"), r.begin("a"), r.withdraw("a"), r.admit("a"), r.begin("a"))
    r.relaunch(forward=True)
    assert (r.attempts(), r.calls()) == ({"a": 2}, [])


def test_a_checkpoint_keeps_a_rollout_that_is_withdrawn_after_it(r):
    r.generated("a")
    r.ok(r.prepare(), r.fragment())
    r.no("stale_attempt", r.withdraw("a", attempt=2))
    assert r.no("checkpoint_open", r.withdraw("a")) == {"checkpoint": 1}
    r.ok(r.commit(), r.withdraw("a"))
    r.generating("a")
    r.relaunch()
    assert (r.calls(), r.keys()) == ([("a", "c", "sealed", 10)], {"A": "protected", "a0": "collectable"})


def test_archiving_erases_what_the_redo_log_once_held(r):
    r.trained("a")
    r.ok(r.finish(), r.condemn("A"), r.deleted("A"))
    run = "(SELECT id FROM ledger_state.runs WHERE name = %s)"
    entries = f"SELECT count(*) FROM ledger_state.redo_entries WHERE run = {run}"
    assert r.sql.execute(entries, [r.run]).fetchone() == (1,)
    [(events,)] = r.view("runs", "position")
    r.sql.execute(f"SELECT ledger_state.archive_run({run}, 'host', 'file', %s, repeat('0', 64))", [r.run, events])
    assert r.sql.execute(entries, [r.run]).fetchone() == (0,)
