"""Replay: any moment, what changed, one rollout's story, and flat memory."""

import json
import tracemalloc
from datetime import datetime, timedelta

import pytest
from psycopg.rows import dict_row

from prefix_ledger.audit import replay
from prefix_ledger.audit.admin import rebuild
from prefix_ledger.audit.history.moments import Inquiry
from prefix_ledger.audit.history.open_source import open_history
from prefix_ledger.audit.history.replay import VIEWS, Moment
from prefix_ledger.audit.history.story import Story
from prefix_ledger.audit.report.page import summarise
from prefix_ledger.audit.verify.verifier import verify
from prefix_ledger.core.errors import SchemaMismatch, UnknownRun, UsageError
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.queries import log_pages
from tests.support.commands import Commands, accepted, entry
from tests.support.journals import journal_on, shown
from tests.support.operations import operate
from tests.support.recorded_runs import crashed_run, exported, random_commands, tamper

COLUMNS = {
    "protection": ("key", "kind", "bytes", "state"),
    "rollouts": ("rollout", "shard", "attempt", "complete"),
    "calls": ("rollout", "call", "state", "tokens"),
    "checkpoints": ("checkpoint", "label", "weight_version", "parent", "pinned", "state"),
    "redo": ("rollout", "position", "outcome", "batch"),
}


@pytest.fixture
def journal(url):
    with journal_on(url) as journal:
        yield journal


def views_of(state):
    return {view: {tuple(map(row.get, names)) for row in VIEWS[view](state)} for view, names in COLUMNS.items()}


def inquire(url, since=None, rollout=None, **moment):
    with open_history("run", url, None) as history:
        return Inquiry(history, Moment(**moment), since, rollout)


@pytest.mark.slow
@pytest.mark.parametrize("redo", [False, True])
def test_random_runs_replay_verify_and_add_up(journal, url, sql, monkeypatch, redo):
    monkeypatch.setattr(log_pages, "PAGE_EVENTS", 97)
    for seed in range(8):
        run = f"run{seed}"
        commands, expected = random_commands(run, seed, 450, redo)
        journal.apply(commands)
        for event, state in replay(run, url=url):
            assert views_of(state) == expected[event.position], (seed, event)
        assert state.position == max(expected)
        query = "SELECT * FROM ledger.checkpoints WHERE run = %s ORDER BY checkpoint"
        assert list(state.checkpoints()) == sql.cursor(row_factory=dict_row).execute(query, [run]).fetchall()
        assert verify(run, url).faults == []
        with Database(url) as database:
            assert rebuild.rebuild(database, run).corrected == {}
        with open_history(run, url, None) as history:
            summary = summarise(history)
            with monkeypatch.context() as patch:  # a story misses nothing while it is at rest
                patch.setattr(Story, "is_at_rest", False)
                assert summarise(history) | {"made": None} == summary | {"made": None}
        names = ("position", "recovered", "restarted", "lost", "reused", "rollouts_reused", "since_save")
        columns = "position, tokens_recovered, tokens_restarted, tokens_lost, coalesce(tokens_reused, 0)"
        columns += ", coalesce(rollouts_reused, 0), coalesce(tokens_since_save, 0)"
        assert [tuple(map(c.get, names)) for c in summary["crashes"]] == shown(sql, columns, "recoveries", run)
        totals, rows, last = summary["totals"], summary["list"]["rows"], expected[state.position]
        assert 0 <= totals["reused"] <= totals["saved"]
        live = {name: tokens for name, _, standing, tokens, *_ in rows if standing in ("under way", "complete")}
        assert live == {name: sum(c[3] for c in last["calls"] if c[0] == name) for name, *_ in last["rollouts"]}
        assert summary["safe"]["live_tokens"] == sum(live.values())
        series = summary["series"]
        for index, position in list(enumerate(series["position"]))[1:]:
            for standing in ("protected", "collectable"):
                rows = expected[position]["protection"]
                sizes = [size or 0 for _, kind, size, state in rows if state == standing and kind != "orphan"]
                assert (series[f"{standing}_keys"][index], series[f"{standing}_bytes"][index]) == (
                    len(sizes),
                    sum(sizes),
                )
        standings = {key: standing for key, _, _, standing in expected[state.position]["protection"]}
        for life in (life for rollout in summary["rollouts"] for life in rollout["keys"]):
            assert life["phases"][-1]["state"] == standings[life["key"]]
            for phase in life["phases"]:
                then = {key: standing for key, _, _, standing in expected[phase["position"]]["protection"]}
                assert phase["state"] == then[life["key"]]


def test_json_has_the_views_rows_and_nothing_is_written(journal, sql, cli):
    crashed_run(journal)
    result = json.loads(cli("replay", "run", "--json", env={"PGOPTIONS": "-c default_transaction_read_only=on"}).stdout)
    assert (result["position"], result["launch"], result["head"]) == (17, 2, 1)
    sql.execute("SET TimeZone = UTC")
    for view, names in COLUMNS.items():
        rows = sql.cursor(row_factory=dict_row).execute(f"SELECT * FROM ledger.{view} ORDER BY 2").fetchall()
        expected = json.loads(json.dumps(rows, default=datetime.isoformat))
        assert sorted(result[view], key=lambda row: row[names[0]]) == expected


def test_each_way_to_name_a_moment(journal, url, sql):
    crashed_run(journal)
    times = dict(shown(sql, "position, at", "events"))

    def end(**moment):
        return list(replay("run", url=url, **moment))[-1][0].position

    assert (end(until=9), end(checkpoint=1), end(at=times[9]), end()) == (9, 8, 10, 17)
    assert end(at=times[9] - timedelta(microseconds=1)) == 8
    assert end(at=times[9].isoformat()) == 10
    assert end(at="9999-01-01") == 17
    for wrong in [{"until": 18}, {"until": 0}, {"checkpoint": 2}, {"at": "2001-01-01"}, {"at": "noon"}]:
        with pytest.raises(UsageError):
            end(**wrong)
    with pytest.raises(UsageError, match="at most one"):
        end(until=3, checkpoint=1)
    with pytest.raises(UnknownRun, match="near names: run"):
        next(replay("runn", url=url))


def test_since_gives_each_row_that_changed(journal, url):
    crashed_run(journal)
    inquiry = inquire(url, since=10)

    def changes(view, column):
        name = COLUMNS[view][0]
        return {(b or a)[name]: (b and b[column], a and a[column]) for b, a in inquiry.changes(view)}

    assert changes("protection", "state") == {
        "k2": ("collectable", "deleted"),
        "t1": ("protected", "condemned"),
        "t2": (None, "protected"),
    }
    assert (changes("rollouts", "attempt"), changes("checkpoints", "state")) == ({"r": (1, 2)}, {})
    assert list(inquire(url, since=17).changes("protection")) == []
    with pytest.raises(UsageError, match="--since"):
        inquire(url, since=9, until=8)


def test_a_story_marks_what_restores_undid_and_brought_back(journal, url):
    c, second = Commands(), Commands(launch=2)
    accepted(journal, c.start(keep=None), c.join(), c.admit("r"), c.begin("r"), c.prepare())
    accepted(journal, c.cut("r", "before-fragment"), c.fragment(calls=[entry("r", 4)]), c.commit())  # 6 to 8
    accepted(journal, c.cut("r", "later", 4), *c.save(2, calls=[entry("r", 8)]), c.retire("r"))  # 9 to 13
    accepted(journal, c.restore(checkpoint=1), second.consume("r", attempt=2), c.restore(checkpoint=2))  # 14 to 16

    def abandoned(until):
        return [step.position for step in inquire(url, rollout="r", until=until).story.steps if step.abandoned]

    assert (abandoned(13), abandoned(15), abandoned(16)) == ([], [9, 11, 13], [13, 14, 15])
    phases = inquire(url, rollout="r").story.lives["later"].phases
    assert [(phase.position, phase.held_by_call, phase.checkpoints) for phase in phases] == [
        (9, True, []),
        (11, True, [2]),
        (13, False, [2]),
        (16, True, [2]),
    ]
    with pytest.raises(UsageError, match="nobody"):
        inquire(url, rollout="nobody")


def test_the_tables_for_people(journal, url):
    crashed_run(journal, rollout="r\u202e")
    state = operate(url, "replay", "run", "--checkpoint", "1").stdout
    assert "position 8 of 17 (commit" in state
    assert ["r\\u202e", "c", "running", "4"] in [line.split() for line in state.splitlines()]
    story = operate(url, "replay", "run", "--rollout", "r\u202e", "--since", "8").stdout
    assert [line.split()[0] for line in story.splitlines() if " abandoned  " in line] == ["9", "10"]
    assert "protected by checkpoint 1" in story
    assert "running -> sealed" in story


def test_an_event_of_a_later_version_stops_the_reader(journal, url, sql):
    crashed_run(journal)
    tamper(sql, "UPDATE ledger_state.events SET version = 2 WHERE position = 5")
    with pytest.raises(SchemaMismatch, match="event 5"):
        list(replay("run", url=url))


def test_memory_does_not_follow_the_runs_age(journal, url, tmp_path):
    c = Commands()
    commands = [c.start()]
    for name in (f"r{number}" for number in range(1200)):
        keys = [f"{name}/orphan-{number}" for number in range(4)] + [name]
        commands += [c.admit(name), c.begin(name), c.seal(name, name), c.retire(name)]
        commands += [c.condemn(*keys), c.deleted(*keys)]
    accepted(journal, *commands, c.condemn("r0"), c.deleted("r0"))
    used = {}
    tracemalloc.start()
    try:
        for event, state in replay(file=exported(url, tmp_path / "run.jsonl")):  # noqa: B007
            if event.position in (1201, 7201):
                used[event.position] = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    # The JSON parser's cache of short strings is bounded, but still filling. A tombstone alone would be 150 bytes.
    assert used[7201] - used[1201] < 5000 * 100
    rows = {row["key"]: row for row in state.protection()}
    assert (len(rows), rows["r0"]["kind"], rows["r0"]["state"]) == (6000, "terminal", "deleted")
