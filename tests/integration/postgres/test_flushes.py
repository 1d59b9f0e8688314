"""A flush's cuts and their tombstones are stored compactly, and nothing that reads them can tell."""

import psycopg
import pytest

from prefix_ledger.audit.admin.rebuild import rebuild
from prefix_ledger.audit.verify.verifier import verify
from prefix_ledger.postgres.database import Database
from tests.support.commands import Commands, Flushing, accepted, refused
from tests.support.journals import journal_on
from tests.support.operations import operate

ROLLOUTS = [f"r{n}" for n in range(12)]
VIEWS = {
    "raw_events": "position, version, launch, op, code, rollout, call, id, data::text, answer::text",
    "events": "position, type, id, data::text, answer::text",
    "protection": "key, kind, bytes, state, reason, rollout, call",
    "deletions": "key, bytes, rollout, call, state, ground, ground_position, condemned_position, deleted_position",
    "storage": "kind, state, keys, bytes",
    "violations": "rule, position",
}


@pytest.fixture
def journal(url):
    with journal_on(url) as journal:
        yield journal


def running(journal, run="run"):
    c = Commands(run)
    accepted(journal, c.start(), c.join(), *(each for name in ROLLOUTS for each in (c.admit(name), c.begin(name))))
    return c


def flush(c, number, first=0, **given):
    """A call's `number`th cut, from 0, for every call."""
    return [
        c.cut(name, f"pack{number}#{n}", 4 * number, **{"id": f"w{number}.{n:08x}", "bytes": n or None, **given})
        for n, name in enumerate(ROLLOUTS, first)
    ]


def collected(journal, run="run", send=lambda journal, *cuts: accepted(Flushing(journal), *cuts)):
    c = running(journal, run)
    cuts = [*flush(c, 0, first=250, incarnation=1), *flush(c, 1, id=None, weight_version=3)]
    keys = [cut["key"] for cut in cuts]
    send(journal, *cuts)
    accepted(journal, *map(c.retire, ROLLOUTS), c.condemn(*keys), c.deleted(*keys[:5]))
    return c


def count(sql, table):
    return sql.execute(f"SELECT count(*) FROM ledger_state.{table}").fetchone()[0]


def test_the_views_show_what_they_would_for_cuts_that_came_one_at_a_time(journal, sql):
    collected(journal, "singly", lambda journal, *cuts: [accepted(journal, cut) for cut in cuts])
    assert (count(sql, "flushes"), count(sql, "tombstones")) == (0, 24)
    collected(journal, "together")
    assert [count(sql, table) for table in ("flushes", "tombstones", "chunk_tombstones")] == [2, 24, 12]
    for view, columns in VIEWS.items():
        query = f"SELECT {columns} FROM ledger.{view} WHERE run = %s ORDER BY 1, 2"
        assert sql.execute(query, ["together"]).fetchall() == sql.execute(query, ["singly"]).fetchall(), view
    for function in ("key_history(%s, 'pack0#253')", "find_keys(%s, 'pack0#253')", "find_keys(%s, 'pack1')"):
        columns = "position, change, ground" if "history" in function else VIEWS["protection"]
        query = f"SELECT {columns} FROM ledger.{function} ORDER BY 1"
        assert sql.execute(query, ["together"]).fetchall() == sql.execute(query, ["singly"]).fetchall() != []


def test_a_flush_that_is_sent_again_is_answered_and_not_repeated(journal, sql):
    cuts = flush(running(journal), 0)
    answers, events = Flushing(journal).apply(cuts), count(sql, "events")
    assert Flushing(journal).apply(cuts) == journal.apply(cuts) == answers == [{"ok": True, "tokens": 4}] * 12
    assert journal.apply(cuts[7:8]) + Flushing(journal).apply(cuts[10:]) == answers[:3]
    assert refused(journal, "id_conflict", {**cuts[7], "tokens": 5}) == {"position": events - 4}
    assert count(sql, "events") == events


def test_an_id_that_only_sorts_among_a_flushs_is_new(journal):
    c = running(journal)
    accepted(Flushing(journal), *flush(c, 0))
    accepted(journal, *(c.hold(id=name) for name in ("w0.00000003.00000000", "w0.00000003x", "w0.0000000c")))
    refused(journal, "id_conflict", c.hold(id="w0.0000000b"))


@pytest.mark.parametrize("earlier", ["a flush", "a collected flush", "a single cut", "an orphan"])
@pytest.mark.parametrize("as_a_flush", [False, True])
def test_no_key_is_taken_twice(journal, earlier, as_a_flush):
    if earlier == "a collected flush":
        c, taken = collected(journal), range(12)
    else:
        c, taken = running(journal), range(12) if earlier == "a flush" else [10]
        before = [{**cut, "key": f"pack1#{n}"} for n, cut in enumerate(flush(c, 0)) if n in taken]
        accepted(
            Flushing(journal) if earlier == "a flush" else journal,
            *([c.condemn("pack1#10")] if earlier == "an orphan" else before),
        )
    names = [f"new{n}" for n in range(8, 14)]
    accepted(journal, *(each for name in names for each in (c.admit(name), c.begin(name))))
    answers = (Flushing(journal) if as_a_flush else journal).apply(
        [c.cut(name, f"pack1#{n}") for n, name in enumerate(names, 8)]
    )
    assert [answer.get("code") for answer in answers] == ["key_reused" if n in taken else None for n in range(8, 14)]


def test_a_flush_with_an_odd_cut_is_written_in_full(journal, sql, url):
    c = running(journal)
    wrong, huge = flush(c, 0)[:6], flush(c, 0, first=20, id=None)[6:]
    wrong[4]["offset"], huge[2]["weight_version"] = 1, 2**40
    codes = [answer.get("code") for answer in Flushing(journal).apply([*wrong, *huge])]
    assert codes == [None] * 4 + ["offset_mismatch"] + [None] * 7
    assert count(sql, "flushes") == 0
    assert verify("run", url).ok


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE ledger_state.chunk_tombstones SET ground = 'sealed' WHERE rollout = 'r3'",
        "UPDATE ledger_state.chunk_tombstones SET recorded = recorded[1:1] WHERE rollout = 'r3'",
        "UPDATE ledger_state.chunk_tombstones SET rollout = 'other' WHERE rollout = 'r3'",
        "DELETE FROM ledger_state.chunk_tombstones",
    ],
)
def test_wrong_grouped_tombstones_are_found_and_mended(journal, sql, url, damage):
    collected(journal)
    assert verify("run", url).ok
    sql.execute(damage)
    assert not verify("run", url).ok
    with Database(url) as database:
        assert list(rebuild(database, "run").corrected) == ["tombstones"]
    assert verify("run", url).ok


@pytest.mark.parametrize("way_out", ["archive", "rm"])
def test_a_flush_leaves_only_with_its_run(journal, sql, url, tmp_path, way_out):
    c = collected(journal)
    for change in ("UPDATE ledger_state.flushes SET pack = 'other'", "DELETE FROM ledger_state.flushes"):
        with pytest.raises(psycopg.errors.InsufficientPrivilege, match="append-only"):
            sql.execute(change)
    accepted(journal, c.deleted(*(key for (key,) in sql.execute("SELECT key FROM ledger.protection"))), c.finish())
    result = operate(url, way_out, "run", "-o", tmp_path / "run.jsonl", *["--yes"] * (way_out == "rm"))
    assert result.returncode == 0, result
    assert [count(sql, table) for table in ("events", "flushes", "chunk_tombstones")] == [0, 0, 0]
    assert verify(None, file=tmp_path / "run.jsonl").ok
