"""Each command's effect, answer and refusals, as stories. The state machine covers how they combine."""

import json
import re

import psycopg
import pytest

from prefix_ledger.core.commands import SHAPES
from prefix_ledger.core.errors import REFUSALS
from tests.support.commands import ADMISSION, Commands, digest, entry
from tests.support.journals import Run, journal_on
from tests.support.processes import ROOT


@pytest.fixture(scope="module")
def new_run(module_url):
    with journal_on(module_url) as journal, psycopg.connect(module_url, autocommit=True) as sql:
        yield lambda *shards, **start: Run(journal, sql, shards or ["s0"], **start)


@pytest.fixture
def r(new_run):
    return new_run()


def differs(details):
    return details["expected"], details["actual"]


def has(answer, **fields):
    return {name: answer[name] for name in fields} == fields


class TestTheLog:
    def test_only_three_refusals_leave_no_event(self, r):
        r.no("unknown_run", r.join(run="nobody"))
        r.no("invalid", r.join(shard="", run="nobody"))
        r.ok(r.admit("r", id="a"))
        r.no("id_conflict", r.admit("q", id="a"))
        r.no("run_exists", r.start())
        r.no("call_not_held", r.cut("r", "k"))
        assert r.view("events", "position, type, launch, rollout, call") == [
            (1, "start", 1, None, None),
            (2, "join", 1, None, None),
            (3, "admit", 1, "r", None),
            (4, "refused", 1, None, None),
            (5, "refused", 1, "r", "c"),
        ]
        [*_, (_, data, timed)] = r.view("events", "position, data, at <= now()")
        assert timed and has(data, op="cut", code="call_not_held", key="k")

    def test_a_retry_gets_the_first_answer_though_the_run_has_moved_on(self, r):
        first = [
            r.begin("r", id="early"),
            r.admit("r", id="a", meta={"x": 1e16, "y": 1.0, "z": 10**30}),
            r.join(id="j"),
        ]
        answers = r.journal.apply(first)
        r.ok(r.finish())
        events = r.view("events", "position")
        assert answers[0]["code"] == "unknown_rollout"
        assert json.dumps(r.journal.apply(first)) == json.dumps(answers)
        assert r.ok({**first[1], "incarnation": None}) == answers[1]
        r.no("id_conflict", {**first[1], "meta": {"x": 1e16, "y": 1, "z": 10**30}})
        assert r.view("events", "position") == events

    def test_ids_belong_to_a_run_and_a_null_keep_is_not_an_absent_one(self, r):
        first, second = Commands(r.run + "a"), Commands(r.run + "b")
        r.ok(first.start(id="s"), second.start(id="s"))
        r.no("id_conflict", first.start(id="s", keep=None))

    def test_a_batch_is_decided_in_order_and_a_refusal_fails_no_neighbour(self, r):
        c = Commands(r.run + "new")
        batch = [c.join(), c.start(), 7, c.admit("r", id="a"), c.admit("r", id="a"), c.admit("r"), c.begin("r")]
        codes = [answer.get("code") for answer in r.journal.apply(batch)]
        assert codes == ["unknown_run", None, "invalid", None, None, "rollout_exists", None]

    def test_the_order_of_checks(self, r):
        r.ok(r.admit("gone"), r.retire("gone"), r.admit("r"), r.complete("r", []), r.hold(id="used"))
        wrong = {
            "tokens": 0,
            "run": "nobody",
            "id": "used",
            "launch": 2,
            "rollout": "gone",
            "attempt": 2,
            "incarnation": 2,
        }
        codes = [
            "invalid",
            "unknown_run",
            "id_conflict",
            "stale_launch",
            "rollout_retired",
            "stale_attempt",
            "stale_incarnation",
        ]
        for code, field in zip(codes, list(wrong), strict=True):
            r.no(code, {**r.cut("r", "k"), **wrong})
            del wrong[field]
        r.no("unknown_rollout", r.cut("never", "k", attempt=2))
        for command in (r.begin("r"), r.cut("r", "k"), r.consume("r"), r.seal("r", "k"), r.complete("r", ["x"])):
            r.no("rollout_complete", command)

    @pytest.mark.parametrize("name", ["NULL", " a ", '"\\{,}', "%s %(x)s $1 :x", "'; --", "e\u0301\u2028😀", "\\u0000"])
    def test_names_are_kept_exactly_as_given(self, r, name):
        key, meta = name.replace("\\", "|"), {name: [name, "\n\x1b"]}
        r.ok(r.admit(name, id=name), r.begin(name, call=name), r.seal(name, key, call=name, stop_reason=f"\n{name}"))
        r.ok(r.admit(name, id=name), *r.save(label=name, meta=meta), r.hold(name), r.hold(name, False))
        assert has(r.relaunch(label=name), meta=meta)
        assert has(r.ok(r.consume(name, call=name, attempt=2)), keys=[key], stop_reason=f"\n{name}")
        assert r.calls() == [(name, name, "sealed", 10)]
        assert len(r.view("events", "position, data, answer")) == 13

    def test_the_largest_values_fit_the_database(self, r):
        name, key, most = "".join(digest(n) for n in range(4)), "".join(digest(n) for n in range(8)), 2**53
        r.ok(r.admit(name, id=name), r.begin(name, call=name, max_tokens=most, prompt_tokens=most))
        r.ok(r.cut(name, key, 0, most, call=name, weight_version=most, bytes=most))
        r.no("over_budget", r.cut(name, "k", most, most, call=name, weight_version=most))
        r.no("stale_launch", r.finish(launch=most))
        r.no("checkpoint_unavailable", r.restore(checkpoint=most))
        r.ok(r.reshard(["s0", *(f"w{n}" for n in range(4095))]), r.prepare(most))
        assert len(r.no("missing_fragments", r.commit())["shards"]) == 4096
        assert r.view("protection", "key, bytes") == [(key, most)]


class TestCalls:
    def test_a_prefix_is_offered_to_the_next_attempt_and_replaced_by_its_terminal_row(self, r):
        r.generating()
        assert r.ok(r.cut("r", "r1", 4, 2, bytes=9))["tokens"] == 6
        r.ok(r.begin("r", call="empty"))
        assert r.ok(r.supersede("r"))["attempt"] == 2
        assert r.calls() == [("r", "c", "offered", 6)]
        assert has(r.ok(r.condemn("r0")), condemned=[], kept=["r0"])
        r.no("call_not_held", r.cut("r", "x", 6, attempt=2))
        r.no("nothing_to_consume", r.consume("r", attempt=2, call="empty"))
        r.no("prefix_available", r.begin("r", attempt=2))
        left = r.ok(r.consume("r", attempt=2))
        assert has(left, state="resumed", keys=["r0", "r1"], tokens=6, remaining=94, digest=digest(6))
        assert r.calls() == [("r", "c", "running", 6)]
        r.ok(r.seal("r", "t", 6, attempt=2))
        assert r.view("protection", "key, kind, bytes, state, reason") == [
            ("r0", "chunk", None, "collectable", "sealed"),
            ("r1", "chunk", 9, "collectable", "sealed"),
            ("t", "terminal", None, "protected", "terminal_row"),
        ]

    def test_the_budget_holds_across_attempts(self, r):
        r.generating()
        r.ok(r.join(), r.consume("r", attempt=2))
        assert differs(r.no("over_budget", r.cut("r", "k", 4, 97, attempt=2))) == (100, 101)
        r.ok(r.cut("r", "k", 4, 96, attempt=2), r.join())
        assert has(r.ok(r.consume("r", attempt=3)), state="exhausted", remaining=0)
        r.no("over_budget", r.seal("r", "t", 100, 101, attempt=3))
        r.ok(r.seal("r", "t", 100, 100, attempt=3, finish_reason="length"))

    def test_a_sealed_call_is_handed_on_whole_and_takes_nothing_more(self, r):
        r.ok(r.admit("r"), r.begin("r"), r.seal("r", "t", stop_reason=50256, reasoning_tokens=10))
        r.no("already_sealed", r.seal("r", "t"))
        r.ok(r.supersede("r"))
        r.no("call_not_held", r.cut("r", "k", attempt=2))
        left = r.ok(r.consume("r", attempt=2))
        assert has(left, state="sealed", keys=["t"], tokens=10, remaining=0, digest=digest(10))
        assert has(left, finish_reason="stop", stop_reason=50256, reasoning_tokens=10)
        r.no("already_sealed", r.cut("r", "k", 10, attempt=2))

    def test_a_consume_that_does_not_match_leaves_the_prefix_on_offer(self, r):
        r.ok(r.admit("r"), r.begin("r"), r.cut("r", "k", weight_version=5))
        r.no("call_taken", r.consume("r", prompt_tokens=9))
        r.ok(r.supersede("r"))
        other = {"attempt": 2, "admission": digest("other")}
        assert differs(r.no("token_count_mismatch", r.consume("r", prompt_tokens=9, **other))) == (3, 9)
        assert differs(r.no("admission_mismatch", r.consume("r", **other))) == (ADMISSION, digest("other"))
        assert differs(r.no("weights_regressed", r.consume("r", attempt=2, weight_version=4))) == (5, 4)
        assert (r.calls(), r.keys()) == ([("r", "c", "offered", 4)], {"k": "protected"})

    def test_a_payload_must_extend_the_prefix(self, r):
        r.ok(r.admit("r"), r.begin("r"))
        assert differs(r.no("prefix_mismatch", r.seal("r", "t", prefix_digest=digest(4)))) == (None, digest(4))
        r.ok(r.cut("r", "k", weight_version=1))
        assert differs(r.no("offset_mismatch", r.cut("r", "x", 3, weight_version=1))) == (4, 3)
        r.no("weights_regressed", r.cut("r", "x", 4))
        r.no("weights_regressed", r.seal("r", "t", 4))
        for code, expected, fields in [
            ("token_count_mismatch", (4, 5), {"prefix_tokens": 5}),
            ("token_count_mismatch", (4, 3), {"tokens": 3}),
            ("prefix_mismatch", (digest(4), digest(5)), {"prefix_digest": digest(5)}),
            ("prefix_mismatch", (digest(4), None), {"prefix_digest": None}),
        ]:
            assert differs(r.no(code, r.seal("r", "t", 4, weight_version=1, **fields))) == expected
        assert r.keys() == {"k": "protected"}

    def test_a_restart_declines_what_was_left_until_this_attempt_adds_to_it(self, r):
        again = {"attempt": 2, "restart": "unreadable"}
        for name in "abc":
            r.generating(name)
        r.no("call_taken", r.begin("a", restart="mine"))
        r.ok(r.join(), r.begin("a", **again), r.consume("b", attempt=2), r.consume("c", attempt=2))
        r.no("call_taken", r.begin("b", attempt=2))
        r.ok(r.begin("b", **again), r.cut("c", "c1", 4, attempt=2))
        for name in "abc":
            r.no("call_taken", r.begin(name, **again))
        assert r.keys("reason") == {"a0": "restarted", "b0": "restarted", "c0": "prefix", "c1": "prefix"}


class TestRolloutsAndShards:
    def test_a_complete_rollout_keeps_its_trajectory_and_attempt_until_it_is_retired(self, new_run):
        r = new_run("s0", "s1")
        r.generating()
        r.ok(r.begin("r", call="d"), r.seal("r", "t", call="d"))
        assert r.no("calls_unsealed", r.complete("r", ["d", "c", "x"]))["calls"] == ["c", "x"]
        r.ok(r.complete("r", ["d"]), r.join(), r.reshard(["s1"], moves={"r": "s1"}))
        r.ok(r.prepare(), r.fragment(1, "s1"), r.commit())
        r.relaunch()
        assert r.view("rollouts", "shard, attempt, complete") == [("s1", 1, True)]
        assert r.keys("reason") == {"r0": "forgotten", "t": "terminal_row"}
        r.ok(r.supersede("r", carry=False))
        assert (r.view("rollouts", "attempt, complete"), r.calls()) == ([(2, False)], [])
        r.no("stale_attempt", r.retire("r", attempt=1))
        r.ok(r.retire("r"))
        r.no("rollout_retired", r.admit("r", "s1"))

    def test_a_shard_that_restarts_fences_only_its_old_self(self, new_run):
        r = new_run("s0", "s1")
        r.generating("a")
        r.generating("b", "s1")
        assert has(r.ok(r.join()), incarnation=2, state=None)
        assert r.attempts() == {"a": 2, "b": 1}
        assert differs(r.no("stale_attempt", r.cut("a", "late", 4))) == (2, 1)
        assert differs(r.no("stale_incarnation", r.consume("a", attempt=2, incarnation=1))) == (2, 1)
        r.no("stale_incarnation", r.admit("c", incarnation=1))
        r.no("unknown_shard", r.admit("c", "s9"))
        r.no("unknown_shard", r.join("s9"))
        r.ok(r.cut("b", "b1", 4, incarnation=1))

    def test_resharding_moves_every_rollout_of_a_shard_that_leaves(self, new_run):
        r = new_run("s0", "s1")
        r.generating("a")
        r.generating("b", "s1")
        r.ok(r.admit("gone"), r.retire("gone"))
        assert has(r.no("shard_not_empty", r.reshard(["s0"])), shard="s1", rollouts=["b"])
        r.no("unknown_shard", r.reshard(["s0"], moves={"b": "s1"}))
        r.no("unknown_rollout", r.reshard(["s0", "s1"], moves={"x": "s0"}))
        r.no("rollout_retired", r.reshard(["s0", "s1"], moves={"gone": "s0"}))
        r.ok(r.prepare(), r.fragment(calls=[entry("a", 4)]))
        r.no("checkpoint_open", r.reshard(["s0"], moves={"b": "s0"}))
        r.ok(r.fragment(1, "s1", [entry("b", 4)]), r.reshard(["s0"], moves={"a": "s0", "b": "s0"}), r.commit())
        assert r.calls() == [("a", "c", "running", 4), ("b", "c", "offered", 4)]
        r.no("unknown_shard", r.join("s1"))
        assert r.ok(r.reshard(["s0", "s1"]), r.join("s1"))["incarnation"] == 2
        r.ok(r.reshard(["s0"]))
        assert r.relaunch()["shards"] == ["s0", "s1"]


class TestCheckpoints:
    def test_each_shard_contributes_once(self, new_run):
        r = new_run("b", "B")
        r.ok(r.reshard(["b", "B", "a"]))
        assert r.no("checkpoint_unavailable", r.fragment(1, "x"))["state"] is None
        assert r.ok(r.prepare())["checkpoint"] == 1
        r.no("checkpoint_open", r.prepare())
        r.no("unknown_shard", r.fragment(1, "x", incarnation=7))
        r.no("stale_incarnation", r.fragment(1, "a", incarnation=0))
        saved = {"key": "state", "digest": digest("state")}
        fragments = [r.fragment(1, "B", state=saved, report={"seconds": 0.5}), r.fragment(1, "a"), r.fragment(1, "b")]
        assert (
            differs(r.no("fragment_digest_mismatch", {**fragments[0], "digest": digest(0)}))[0]
            == fragments[0]["digest"]
        )
        r.ok(fragments[0])
        r.no("stale_incarnation", r.fragment(1, "B", incarnation=2))
        r.no("duplicate_fragment", r.fragment(1, "B", digest=digest(0)))
        r.no("key_reused", r.fragment(1, "b", state=saved))
        assert r.no("missing_fragments", r.commit())["shards"] == ["a", "b"]
        answer = r.ok(r.join("a"), *fragments[1:], r.commit())
        assert has(answer, released=[], digest=digest("".join(each["digest"] for each in fragments)))
        for late in (r.commit(), r.abort(), fragments[1]):
            assert r.no("checkpoint_unavailable", late)["state"] == "committed"
        assert (r.ok(r.join("B"))["state"], r.ok(r.join("b"))["state"]) == (saved, None)
        assert r.view("protection", "kind, state, reason") == [("state", "protected", "checkpoint")]

    def test_how_a_fragments_entries_are_judged(self, new_run):
        r = new_run("s0", "s1")
        for name in ("retired", "complete", "older", "sealed", "é"):
            r.generating(name)
        r.generating("theirs", "s1")
        r.ok(r.prepare(), r.retire("retired"), r.complete("complete", []), r.supersede("older"))
        r.ok(r.seal("sealed", "t", 4), r.cut("é", "é1", 4), r.admit("late"), r.begin("late"))
        assert r.no("fragment_incomplete", r.fragment())["calls"] == [{"rollout": "é", "call": "c"}]
        r.no("fragment_incomplete", r.fragment(calls=[entry("é", 8, attempt=0)]))
        for wrong in [entry("x"), entry("theirs", 4), entry("é", call="x"), entry("older", 4, attempt=2)]:
            r.no("fragment_mismatch", r.fragment(calls=[entry("é"), wrong]))
        for wrong in [{"tokens": 5}, {"digest": digest(8)}, {"digest": None}, {"tokens": 0}]:
            r.no("fragment_mismatch", r.fragment(calls=[{**entry("é", 4), **wrong}]))
        overtaken = [entry(name, 77) for name in ("retired", "complete", "older", "sealed")]
        r.ok(r.fragment(calls=[entry("é", 4), *overtaken]), r.fragment(1, "s1", [entry("theirs")]), r.commit())
        r.relaunch()
        assert [(name, tokens) for name, _, _, tokens in r.calls()] == [
            ("older", 4), ("retired", 4), ("sealed", 10), ("theirs", 4), ("é", 8)
        ]  # fmt: skip
        assert r.attempts() == {"complete": 1, "older": 3, "retired": 2, "sealed": 2, "theirs": 2, "é": 2}

    def test_no_checkpoint_holds_tokens_from_weights_newer_than_its_own(self, r):
        r.ok(r.admit("r"), r.begin("r"), r.cut("r", "k", weight_version=3))
        assert differs(r.no("weights_regressed", r.prepare(2))) == (3, 2)
        r.ok(r.prepare(3), r.admit("late"), r.begin("late"), r.cut("late", "l", weight_version=4))
        r.no("checkpoint_due", r.cut("r", "new", 4, weight_version=4))
        r.no("checkpoint_due", r.seal("r", "new", 4, weight_version=4))
        r.ok(r.fragment(calls=[entry("r", 4)]), r.cut("r", "new", 4, weight_version=4), r.commit())
        r.ok(r.retire("r"), r.retire("late"), r.prepare(0))

    def test_a_chunk_outlives_its_seal_while_a_checkpoint_could_hand_it_out(self, new_run):
        r = new_run(keep=1)
        r.generating()
        r.ok(r.prepare(), r.fragment(calls=[entry("r", 4)]), r.seal("r", "t", 4))
        assert r.ok(r.condemn("r0"))["kept"] == ["r0"]
        r.ok(r.commit(), r.prepare(), r.fragment(2))
        assert r.keys("reason")["r0"] == "checkpoint"
        assert r.ok(r.commit(2))["released"] == [1]
        assert r.keys() == {"r0": "collectable", "t": "protected"}

    @pytest.mark.parametrize("ending", ["abort", "finish", "restore"])
    def test_a_checkpoint_that_is_given_up_lets_go(self, r, ending):
        r.generating()
        r.ok(r.prepare(), r.retire("r"), r.fragment(state={"key": "s", "digest": digest(0)}))
        assert r.keys() == {"r0": "protected", "s": "protected"}
        r.ok(r.restore(from_scratch=True) if ending == "restore" else getattr(r, ending)())
        assert (r.checkpoints(), r.keys()) == (["aborted"], {"r0": "collectable", "s": "collectable"})

    def test_pins_and_releases(self, new_run):
        r = new_run(keep=1)
        r.ok(*r.save(1), r.pin(1), *r.save(2), *r.save(3), r.prepare())
        assert r.checkpoints() == ["committed", "released", "committed", "open"]
        for command, state in [(r.pin(2), "released"), (r.release(4), "open"), (r.restore(checkpoint=2), "released")]:
            assert r.no("checkpoint_unavailable", command)["state"] == state
        r.no("checkpoint_pinned", r.release(1))
        r.no("checkpoint_in_use", r.release(3))
        r.ok(r.finish())
        r.no("stale_launch", r.release(3, launch=1))
        r.ok(r.release(3), r.pin(1, False))
        r.no("no_checkpoint", r.restore())
        assert r.view("checkpoints", "checkpoint, parent, pinned")[:3] == [
            (1, None, False),
            (2, 1, False),
            (3, 2, False),
        ]

    @pytest.mark.parametrize(("keep", "released"), [({}, [1, 2]), ({"keep": None}, []), ({"keep": 3}, [1])])
    def test_how_many_are_kept(self, new_run, keep, released):
        r = new_run(**keep)
        assert [each for number in range(1, 5) for each in r.ok(*r.save(number))["released"]] == released


class TestRestoring:
    def test_the_future_after_the_checkpoint_is_abandoned(self, r):
        r.generating()
        r.ok(r.admit("before"), r.retire("before"), *r.save(1, [entry("r", 4)], weight_version=7, meta={"at": "p"}))
        r.ok(r.cut("r", "r1", 4), r.seal("r", "t", 8), r.retire("r"), r.admit("after"), r.retire("after"))
        assert has(r.relaunch(), launch=2, shards=["s0"], checkpoint=1, weight_version=7, meta={"at": "p"})
        assert differs(r.no("stale_launch", r.admit("zombie", launch=1))) == (2, 1)
        assert r.keys() == {"r0": "protected", "r1": "collectable", "t": "collectable"}
        r.no("rollout_retired", r.admit("before"))
        assert r.ok(r.admit("after"), r.consume("r", attempt=2))["keys"] == ["r0"]
        r.no("key_reused", r.cut("r", "r1", 4, attempt=2))

    def test_an_offered_prefix_passes_through_checkpoints_that_never_list_it(self, new_run):
        r = new_run(keep=1)
        r.generating()
        r.ok(*r.save(1, [entry("r", 4)]))
        for number in (2, 3):
            r.relaunch()
            r.ok(*r.save(number))
        r.relaunch()
        assert r.ok(r.consume("r", attempt=4))["keys"] == ["r0"]

    def test_a_rollback_keeps_its_own_line_and_releases_the_newer_branch(self, new_run):
        r = new_run(keep=3)
        r.ok(*r.save(1, label="good"), *r.save(2, label="good"), *r.save(3, label="bad"))
        assert r.no("checkpoint_unavailable", r.restore(label="none"))["state"] is None
        assert r.relaunch(label="good")["checkpoint"] == 2
        assert r.ok(*r.save(4))["released"] == [3]

    def test_from_scratch_keeps_only_shards_checkpoints_and_holds(self, r):
        r.no("no_checkpoint", r.restore())
        r.generating()
        r.ok(*r.save(1, [entry("r", 4)]), r.retire("r"), r.reshard(["s5"]), r.hold(), r.finish())
        r.no("stale_launch", r.join("s5"))
        assert has(
            r.relaunch(from_scratch=True), launch=2, shards=["s5"], checkpoint=None, weight_version=None, meta=None
        )
        r.no("no_checkpoint", r.restore())
        assert r.ok(r.admit("r", "s5"), r.condemn("orphan"))["kept"] == ["orphan"]
        r.relaunch(checkpoint=1)
        assert r.calls() == [("r", "c", "offered", 4)]


class TestCollection:
    def test_keys_only_move_right_and_are_never_used_again(self, r):
        r.generating()
        r.ok(r.seal("r", "t", 4), r.begin("r", call="d"))
        assert has(r.ok(r.condemn("r0", "t", "orphan")), condemned=["r0", "orphan"], kept=["t"])
        assert r.no("not_condemned", r.deleted("r0", "t", "x"))["keys"] == ["t", "x"]
        assert r.keys() == {"r0": "condemned", "t": "protected", "orphan": "condemned"}
        assert r.ok(r.deleted("r0"), r.deleted("r0"), r.deleted(), r.condemn("r0"))["condemned"] == ["r0"]
        for key in ("r0", "t", "orphan"):
            r.no("key_reused", r.cut("r", key, call="d"))
            r.no("key_reused", r.seal("r", key, call="d"))
        r.ok(r.finish())
        assert r.keys() == {"r0": "deleted", "t": "collectable", "orphan": "condemned"}

    def test_any_hold_keeps_the_evidence(self, r):
        r.generating()
        r.ok(r.retire("r"), r.condemn("early"), r.hold("a"), r.hold("b"), r.hold("b"), r.hold("b", False))
        assert has(r.ok(r.condemn("early", "r0", "orphan")), condemned=["early"], kept=["r0", "orphan"])
        assert r.keys() == {"early": "condemned", "r0": "collectable"}
        assert r.ok(r.hold("a", False), r.condemn("r0"))["condemned"] == ["r0"]


def test_the_reference_names_every_command_field_and_code():
    named = set(
        re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", (ROOT / "docs/reference/protocol.md").read_text())))
    )
    fields = {name for shape in SHAPES.values() for name in shape.__annotations__}
    assert {*SHAPES, *fields, *set(REFUSALS)} - named == set()
