"""The pure rules and effects, with no database."""

from copy import deepcopy
from random import Random

import pytest

from prefix_ledger.core import effects, views
from prefix_ledger.core.rules.checks import is_checkpoint_due
from prefix_ledger.core.rules.decisions import decide, submit
from prefix_ledger.core.state import Key, RunState
from prefix_ledger.core.validation import validate
from tests.support.command_source import CommandSource
from tests.support.commands import Commands, digest, entry
from tests.support.oracle import Oracle

c, later = Commands(), Commands(launch=2)
OTHER = digest("other")
RUNNING = [
    c.start(["s0", "s1"]),
    c.join(),
    c.admit("r"),
    c.begin("r", max_tokens=10),
    c.cut("r", "k", weight_version=3),
]
OFFERED = [*RUNNING, c.supersede("r")]
SEALED = [*RUNNING, c.seal("r", "t", prefix=4, weight_version=3)]
OPEN = [*RUNNING, c.prepare(3)]
SAVED = [c.start(), c.join(), *c.save()]


def after(*commands):
    state = RunState()
    for command in commands:
        answer, _ = submit(state, validate(command), {})
        assert answer["ok"], (command, answer)
    return state


def answer_to(command, history):
    state = after(*history)
    before = deepcopy(state)
    event = decide(state, validate(command))
    assert state == before
    return event.answer


def protection(state):
    return {row["key"]: (row["state"], row["reason"]) for row in views.protection(state)}


# Each command is wrong in one way for each code. The first code answers, and putting that right brings up the next.
ORDERS = {
    "any command on a rollout": (
        [*SEALED, c.complete("r"), c.admit("gone"), c.retire("gone")],
        c.begin("gone", launch=2, attempt=2, incarnation=2),
        [
            ("stale_launch", {"launch": 1}),
            ("rollout_retired", {"rollout": "unknown"}),
            ("unknown_rollout", {"rollout": "r"}),
            ("stale_attempt", {"attempt": 1}),
            ("stale_incarnation", {"incarnation": 1}),
            ("rollout_complete", None),
        ],
    ),
    "admit": (
        [*RUNNING, c.admit("gone"), c.retire("gone")],
        c.admit("r", "s9", incarnation=2),
        [
            ("rollout_exists", {"rollout": "gone"}),
            ("rollout_retired", {"rollout": "new"}),
            ("unknown_shard", {"shard": "s0"}),
            ("stale_incarnation", {"incarnation": 1}),
        ],
    ),
    "begin": (
        [*OFFERED, c.begin("r", attempt=2, call="d")],
        c.begin("r", attempt=2, call="d"),
        [("call_taken", {"call": "c"}), ("prefix_available", {"restart": "why"})],
    ),
    "consume": (
        [*OFFERED, c.begin("r", attempt=2, call="d")],
        c.consume("r", attempt=2, call="e", prompt_tokens=9, admission=OTHER),
        [
            ("nothing_to_consume", {"call": "d"}),
            ("call_taken", {"call": "c"}),
            ("token_count_mismatch", {"prompt_tokens": 3}),
            ("admission_mismatch", {"admission": c.begin("r")["admission"]}),
            ("weights_regressed", {"weight_version": 3}),
        ],
    ),
    "cut": (
        [*OPEN, c.begin("r", call="d"), c.seal("r", "t", call="d")],
        c.cut("r", "k", offset=5, tokens=7, call="e"),
        [
            ("call_not_held", {"call": "d"}),
            ("already_sealed", {"call": "c"}),
            ("key_reused", {"key": "new"}),
            ("offset_mismatch", {"offset": 4}),
            ("over_budget", {"tokens": 6}),
            ("weights_regressed", {"weight_version": 4}),
            ("checkpoint_due", {"weight_version": 3}),
        ],
    ),
    "seal": (
        OPEN,
        c.seal("r", "t", prefix=3, tokens=3, weight_version=4),
        [
            ("token_count_mismatch", {"prefix_tokens": 4}),
            ("token_count_mismatch", {"tokens": 11}),
            ("prefix_mismatch", {"prefix_digest": digest(4)}),
            ("over_budget", {"tokens": 4}),
            ("checkpoint_due", {"weight_version": 3}),
        ],
    ),
    "fragment": (
        [*OPEN, c.join("s1"), c.fragment(shard="s1")],
        c.fragment(2, "s9", incarnation=2, digest=OTHER),
        [
            ("checkpoint_unavailable", {"checkpoint": 1}),
            ("unknown_shard", {"shard": "s1"}),
            ("stale_incarnation", {"incarnation": 1}),
            ("duplicate_fragment", {"shard": "s0"}),
            ("fragment_digest_mismatch", c.fragment(calls=[entry("r", 3)])),
            ("fragment_mismatch", c.fragment()),
            ("fragment_incomplete", c.fragment(calls=[entry("r", 4)])),
        ],
    ),
    "commit": (OPEN, c.commit(2), [("checkpoint_unavailable", {"checkpoint": 1}), ("missing_fragments", None)]),
    "release": (
        [*SAVED, c.pin(1), *c.save(2), *c.save(3)],
        c.release(4),
        [
            ("checkpoint_unavailable", {"checkpoint": 1}),
            ("checkpoint_pinned", {"checkpoint": 3}),
            ("checkpoint_in_use", {"checkpoint": 2}),
        ],
    ),
    "going forward": (
        [c.start(redo=True), c.join(), *c.save(1), *c.save(2)],
        c.restore(forward=True, checkpoint=3),
        [("checkpoint_unavailable", {"checkpoint": 1}), ("forward_unavailable", {"checkpoint": 2})],
    ),
}


@pytest.mark.parametrize(("history", "command", "steps"), ORDERS.values(), ids=ORDERS)
def test_checks_come_in_the_protocols_order_and_deciding_changes_nothing(history, command, steps):
    for code, mended in steps:
        assert answer_to(command, history).get("code") == code
        if mended is None:
            return
        command = {**command, **mended}
    assert answer_to(command, history)["ok"]


@pytest.mark.parametrize(
    ("commands", "reason"),
    [
        ([c.seal("r", "t", prefix=4, weight_version=3)], "sealed"),
        ([c.supersede("r"), c.begin("r", attempt=2, restart="why")], "restarted"),
        ([c.supersede("r", carry=False)], "superseded"),
        ([c.complete("r", calls=[])], "forgotten"),
        ([c.retire("r")], "retired"),
        ([c.restore(from_scratch=True)], "abandoned"),
        ([c.finish()], "finished"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_key_is_protected_until_its_call_lets_go_unless_a_checkpoint_has_it(commands, reason):
    assert protection(after(*RUNNING, *commands[:-1]))["k"] == ("protected", "prefix")
    assert protection(after(*RUNNING, *commands))["k"] == ("collectable", reason)
    saving = [c.prepare(3), c.fragment(calls=[entry("r", 4)]), c.join("s1"), c.fragment(shard="s1"), c.commit()]
    assert protection(after(*RUNNING, *saving, *commands))["k"] == ("protected", "checkpoint")


def test_a_key_was_held_after_the_start_of_each_life_and_up_to_its_end():
    key = Key("k", "chunk", OTHER, recorded=2, born=9, died=11, earlier=[2, 4, 6, 7])
    assert [position for position in range(14) if key.was_held_at(position)] == [3, 4, 7, 10, 11]


def test_a_rollback_undoes_only_the_retirements_since_its_checkpoints_prepare():
    history = [c.start(), c.join(), c.admit("a"), c.admit("b"), c.retire("a"), c.prepare(), c.retire("b")]
    state = after(*history, c.fragment(), c.commit(), c.restore())
    assert (state.is_retired("a"), state.is_retired("b"), list(state.rollouts)) == (True, False, ["b"])


def test_keep_spares_the_heads_ancestors_before_a_newer_branch_and_does_not_count_pins():
    history = [c.start(keep=2), c.join(), *c.save(1), c.pin(1), *c.save(2), *c.save(3), c.restore(checkpoint=2)]
    history += [later.join(), later.prepare(), later.fragment(4)]
    assert answer_to(later.commit(4), history)["released"] == [3]


def test_condemn_keeps_what_is_protected_and_under_a_hold_all_that_is_not_yet_condemned():
    asked = c.condemn("k", "t", "orphan", "earlier")
    history = [*SEALED, c.condemn("earlier")]
    assert answer_to(asked, history) == {"ok": True, "condemned": ["k", "orphan", "earlier"], "kept": ["t"]}
    assert answer_to(asked, [*history, c.hold()]) == {
        "ok": True,
        "condemned": ["earlier"],
        "kept": ["k", "t", "orphan"],
    }
    assert answer_to(c.deleted("k"), history)["code"] == "not_condemned"


def test_a_recorded_key_that_was_not_loaded_is_not_taken_for_an_orphan():
    state = after(c.start())
    state.collectable_unloaded = {"recorded"}
    answer, _ = submit(state, c.condemn("recorded", "orphan"), {})
    assert (answer["condemned"], list(state.tombstones)) == (["recorded", "orphan"], ["orphan"])


def test_a_payload_waits_only_for_a_checkpoint_of_older_weights():
    assert [is_checkpoint_due(3, awaiting) for awaiting in (None, 0, 2, 3, 4)] == [False, True, True, False, False]


def test_an_id_gets_its_first_answer_again_and_appends_nothing():
    state, by_id = after(c.start()), {}
    refusal, event = submit(state, c.retire("r", id="x"), by_id)
    submit(state, c.admit("r"), by_id)
    assert (event.type, submit(state, c.retire("r", id="x"), by_id)) == ("refused", (refusal, None))
    conflict, event = submit(state, c.retire("r", id="x", outcome="dropped"), by_id)
    assert (conflict["code"], event, state.position) == ("id_conflict", None, 3)


@pytest.mark.parametrize("redo", [False, True], ids=["plain", "with a redo log"])
@pytest.mark.parametrize("seed", range(10))
def test_the_core_agrees_with_the_oracle_and_its_events_add_up_to_its_state(seed, redo):
    oracle, state, replayed, by_id = Oracle(), RunState(), RunState(), {}
    source = CommandSource("run", oracle, Random(seed), redo)
    for _ in range(600):
        command = source.next()
        right = oracle.answer(deepcopy(command))
        answer, event = submit(state, validate(command), by_id)
        if isinstance(right, set):
            assert answer.get("code") in right, command
        else:
            unordered = {name: sorted(answer[name]) for name in ("condemned", "kept") if name in answer}
            assert right.items() <= (answer | unordered).items(), command
        if event:
            effects.apply(replayed, event)
        assert {name for name, key in state.keys.items() if state.is_protected(key)} == oracle.protected(), command
        assert {tuple(row.values()) for row in views.calls(state)} == oracle.views()["calls"], command
        assert {tuple(row.values()) for row in views.redo(state)} == oracle.redo_view(), command
    assert replayed == state
