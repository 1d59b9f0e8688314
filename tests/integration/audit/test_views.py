"""The operator's views, on a run whose every number is known."""

import json

import pytest

from tests.support.commands import Commands, digest, entry
from tests.support.operations import night_shift, select, send, tuples
from tests.support.processes import ROOT


@pytest.fixture(scope="module")
def shift(module_url):
    night_shift(module_url, meta={"team": "rl"})
    return lambda query: tuples(module_url, query)


def test_every_view_column_and_function_has_a_comment_and_a_place_in_the_docs(shift):
    comments = shift("""
        SELECT relname, '' AS attname, obj_description(oid) FROM pg_class WHERE relnamespace = 'ledger'::regnamespace
        UNION ALL
        SELECT relname, attname, col_description(c.oid, attnum)
        FROM pg_class AS c JOIN pg_attribute ON attrelid = c.oid WHERE relnamespace = 'ledger'::regnamespace
        UNION ALL
        SELECT proname, '', obj_description(oid) FROM pg_proc WHERE pronamespace = 'ledger'::regnamespace""")
    assert len(comments) > 150
    assert [(name, column) for name, column, comment in comments if not comment] == []
    manual = (ROOT / "docs/reference/sql.md").read_text()
    assert {name for name, _, _ in comments if f"| `{name}" not in manual} == set()


def test_runs_and_shards(shift):
    columns = "run, finished, launch, head, open_checkpoint, keep, shards, rollouts, holds, meta"
    assert shift(f"SELECT {columns} FROM ledger.runs") == [("grpo-7b", False, 1, 2, 3, 2, 2, 2, 0, {"team": "rl"})]
    assert shift("SELECT position, last_event_at FROM ledger.runs") == shift(
        "SELECT count(*), max(at) FROM ledger.events"
    )
    shards = "SELECT shard, incarnation, rollouts, last_heard >= joined_at, role FROM ledger.shards ORDER BY 1"
    assert shift(shards) == [("w0", 1, 1, True, "postgres"), ("w1", 1, 1, True, "postgres")]


def test_fragments_include_the_missing_ones(shift):
    assert shift(
        "SELECT checkpoint, checkpoint_state, shard, missing, calls, state_key, report FROM ledger.fragments "
        "WHERE checkpoint <> 2 ORDER BY checkpoint, shard"
    ) == [
        (1, "committed", "w0", False, 1, "env", {"cut": 1, "fell_back": 0, "hold_seconds": 0.25}),
        (1, "committed", "w1", False, 0, None, None),
        (3, "open", "w0", False, 1, None, None),
        (3, "open", "w1", True, None, None, None),
    ]


def test_storage_counts_each_key_once_under_its_newest_holder(shift):
    assert set(shift("SELECT kind, state, holder, checkpoint, keys, bytes FROM ledger.storage")) == {
        ("chunk", "protected", "call", None, 2, 64 + 128),
        ("terminal", "protected", "call", None, 1, 32),
        ("chunk", "protected", "checkpoint", 1, 1, 1),
        ("state", "protected", "checkpoint", 1, 1, 0),
        ("terminal", "protected", "checkpoint", 2, 1, 2),
        ("chunk", "collectable", None, None, 1, 16),
        ("chunk", "condemned", None, None, 1, 8),
        ("orphan", "condemned", None, None, 1, 0),
        ("chunk", "deleted", None, None, 1, 4),
    }


def test_deletions_and_refusals(shift):
    assert shift("SELECT key, state, ground, ground_event, role FROM ledger.deletions ORDER BY key") == [
        ("doomed", "condemned", "sealed", "seal", "postgres"),
        ("gone", "deleted", "sealed", "seal", "postgres"),
        ("stray", "condemned", "orphan", "condemn", "postgres"),
    ]
    assert shift("SELECT op, code, details FROM ledger.refusals") == [
        ("commit", "missing_fragments", {"shards": ["w1"]})
    ]


def test_key_history_is_in_order(shift):
    assert shift("SELECT change, ground, event FROM ledger.key_history('grpo-7b', 'gone')") == [
        ("recorded", None, "cut"),
        ("let_go", "sealed", "seal"),
        ("condemned", "sealed", "condemn"),
        ("deleted", None, "deleted"),
    ]
    assert shift("SELECT * FROM ledger.key_history('grpo-7b', 'never')") == []


def test_recoveries_by_hand(url):
    one, two = Commands(), Commands(launch=2)
    names = ("kept", "declined", "sealed_late")
    send(
        url,
        *(one.start(), one.join()),
        *(each for name in names for each in (one.admit(name), one.begin(name), one.cut(name, name))),
        *(one.prepare(), one.cut("kept", "before_the_fragment", 4, 3)),
        *(one.fragment(calls=[entry(name, 4) for name in names]), one.commit()),
        one.seal("sealed_late", "t", prefix=4, tokens=10),
        *(one.restore(), two.join(), two.consume("kept", attempt=2), two.consume("declined", attempt=2)),
        *(two.begin("declined", attempt=2, restart="penalties"), two.cut("kept", "more", 7, 2, attempt=2)),
        *(two.join(), two.consume("kept", attempt=3), two.begin("sealed_late", attempt=3, restart="no")),
    )
    counts = "calls_recovered, tokens_recovered, calls_restarted, tokens_restarted, calls_lost, tokens_lost"
    assert tuples(url, f"SELECT type, launch, shard, {counts} FROM ledger.recoveries ORDER BY position") == [
        ("restore", 2, None, 1, 7, 1, 4, 1, 6),
        ("rejoin", 2, "s0", 1, 9, 1, 4, 1, 0),
    ]


def forge(url, op, data=None, answer=None, skip=0):
    """Appends to the newest run an accepted event that the rules never saw."""
    select(
        url,
        """INSERT INTO ledger_state.events (run, version, position, writer, launch, op, data, answer)
        SELECT run, 1, position + 1 + %s, 0, 1, %s, %s, %s FROM ledger_state.events
        ORDER BY run DESC, position DESC LIMIT 1""",
        *(skip, op, json.dumps(data or {}), json.dumps({"ok": True, **(answer or {})})),
    )


def condemning(key):
    return "condemn", {"keys": [key]}, {"condemned": [key]}


FAULTS = [
    ([condemning("late")], ("condemned_while_live", "late", None)),
    ([condemning("old")], ("condemned_while_captured", "old", 1)),
    ([condemning("env")], ("condemned_while_captured", "env", 1)),
    ([("hold", {"name": "h", "held": True}), condemning("loose")], ("condemned_under_hold", "loose", None)),
    ([("consume", {}, {"keys": ["live", "doomed"]})], ("handed_out_after_condemn", "doomed", None)),
    ([("join", {}, {"state": {"key": "stray", "digest": digest(0)}})], ("handed_out_after_condemn", "stray", None)),
    ([("cut", {"key": "stray"})], ("key_reused", "stray", None)),
    ([("seal", {"key": "live"})], ("key_reused", "live", None)),
    ([("deleted", {"keys": ["gone", "loose"]})], ("deleted_without_condemn", "loose", None)),
    ([("commit", {"checkpoint": 3}, {"released": []})], ("commit_without_fragment", None, 3)),
    ([("restore", {}, {"checkpoint": 3})], ("checkpoint_unavailable", None, 3)),
    ([("release", {"checkpoint": 2}), ("restore", {}, {"checkpoint": 2})], ("checkpoint_unavailable", None, 2)),
    ([("pin", {}, {}, 2)], ("gap", None, None)),
]


def test_each_planted_fault_is_found_and_nothing_else(url):
    for number, (events, expected) in enumerate(FAULTS):
        run = night_shift(url, f"run{number}").run
        found = "SELECT rule, key, checkpoint FROM ledger.violations WHERE run = %s"
        assert tuples(url, found, run) == []
        for event in events:
            forge(url, *event)
        assert tuples(url, found, run) == [expected]


def test_violations_read_no_projection(url, sql):
    night_shift(url)
    forge(url, *condemning("old"))
    projections = "shards, rollouts, retired, claims, keys, tombstones, undeleted, deletions"
    projections += ", checkpoints, fragments, captures, holds"
    sql.execute(f"SET search_path = ledger_state; TRUNCATE {projections}")
    assert tuples(url, "SELECT rule, key FROM ledger.violations") == [("condemned_while_captured", "old")]


def test_an_archived_run_has_no_gap_but_an_emptied_one_has(url, sql):
    c = Commands()
    send(url, c.start(), c.finish())
    sql.execute("SELECT ledger_state.archive_run(id, 'host', 'file', 2, %s) FROM ledger_state.runs", [digest(0)])
    assert tuples(url, "SELECT mode, position FROM ledger.runs") == [("archived", 0)]
    assert tuples(url, "SELECT rule FROM ledger.violations") == []
    sql.execute("UPDATE ledger_state.runs SET mode = 'live'")
    assert tuples(url, "SELECT rule, position FROM ledger.violations") == [("gap", 1)]
