"""Deciding before locking: what it spares the other writers, and what it must still notice."""

import psycopg
import pytest

from prefix_ledger.audit.admin.rebuild import rebuild
from prefix_ledger.audit.verify.verifier import verify
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.write.draft import Draft
from prefix_ledger.postgres.write.messages import Messenger
from tests.support.commands import Commands, Flushing, accepted, entry, refused
from tests.support.journals import assert_whole_log, journal_on, shown

c = Commands()
NAMES = [f"r{n}" for n in range(40)]
KEYS = [f"pack#{n}" for n in range(40)]
LOCKS = "SELECT FROM pg_locks JOIN pg_database ON oid = database WHERE locktype = 'advisory' AND datname = %s"


@pytest.fixture
def journal(url):
    """Its run has 40 running calls with a chunk each, and a second shard."""
    with journal_on(url) as journal:
        accepted(journal, c.start(["s0", "s1"]), c.join(), c.join("s1"))
        accepted(journal, *(each for name in NAMES for each in (c.admit(name), c.begin(name))))
        accepted(Flushing(journal), *map(c.cut, NAMES, KEYS))
        yield journal


@pytest.fixture
def rival(url):
    with journal_on(url) as rival:
        yield rival


@pytest.fixture
def meanwhile(monkeypatch):
    """`meanwhile(*actions)` has each run between one draft's decision and its commit. It gives the list of drafts."""
    commit, drafts, waiting, running = Draft.commit, [], [], []

    def interrupted(self, *arguments):
        if not running:
            drafts.append(self)
            if waiting:
                running.append(waiting.pop(0))
                running[0]()
                running.clear()
        return commit(self, *arguments)

    monkeypatch.setattr(Draft, "commit", interrupted)
    return lambda *actions: drafts.clear() or waiting.extend(actions) or drafts


def test_a_jobs_commands_hold_no_lock_between_two_messages(journal, sql, database, monkeypatch):
    messages, exchange = [], Messenger.exchange

    def watched(*arguments):
        rows = exchange(*arguments)
        messages.append(sql.execute(LOCKS, [database]).rowcount)
        return rows

    monkeypatch.setattr(Messenger, "exchange", watched)
    accepted(journal, c.seal("r0", "row", 4, id="new", incarnation=1))
    assert messages == [0, 0]  # one to read, and one to lock, check, write and commit
    accepted(Flushing(journal), *(c.cut(name, f"next#{n}", 4) for n, name in enumerate(NAMES[1:])))
    assert messages == [0] * 4
    commands = [c.complete("r0"), c.retire("r0"), c.prepare(), c.fragment(calls=[entry(name, 8) for name in NAMES[1:]])]
    commands += [c.fragment(1, "s1"), c.commit(), c.join(), c.reshard(["s0"]), c.end_redo(), c.release(7), c.hold()]
    commands += [c.hold(held=False), c.condemn(*KEYS), c.deleted(KEYS[0])]
    assert [journal.apply([command])[0].get("code") for command in commands].count(None) == len(commands) - 1
    assert set(messages) == {0}


def test_other_rollouts_commands_only_move_a_drafts_positions(journal, rival, meanwhile, sql, url):
    drafts = meanwhile(lambda: accepted(rival, c.admit("other", "s1"), c.seal("r1", "other", 4)))
    accepted(journal, c.seal("r0", "row", 4), c.complete("r0"), c.retire("r0"), c.admit("new"))
    assert len(drafts) == 1
    last = ["admit", "seal", "seal", "complete", "retire", "admit"]
    assert shown(sql, "position, type", "events")[123:] == [*enumerate(last, 124)]
    assert verify("run", url).ok


@pytest.mark.parametrize("as_a_flush", [False, True], ids=["a cut", "a flush"])
@pytest.mark.parametrize(
    ("first", "code"),
    [
        (c.restore(from_scratch=True), "stale_launch"),
        (c.finish(), "stale_launch"),
        (c.join(), "stale_attempt"),
        (c.retire("r0"), "rollout_retired"),
        (c.prepare(), "checkpoint_due"),
        (c.condemn("next#0"), "key_reused"),
        (c.cut("r1", "next#0", 4), "key_reused"),
        (c.cut("r0", "elsewhere", 4), "offset_mismatch"),
        (c.admit("other", id="a.00000000"), "id_conflict"),
    ],
    ids=lambda each: each["op"] if isinstance(each, dict) else each,
)
def test_a_cut_gets_the_answer_that_is_right_at_its_commit(journal, rival, meanwhile, first, code, as_a_flush):
    meanwhile(lambda: accepted(rival, first))
    cut = c.cut("r0", "next#0", 4, id="a.00000000", weight_version=1, incarnation=1)
    refused(Flushing(journal) if as_a_flush else journal, code, cut)


def test_an_orphan_that_is_recorded_meanwhile_is_kept(journal, rival, meanwhile):
    meanwhile(lambda: accepted(rival, c.seal("r0", "late", 4)))
    assert accepted(journal, c.condemn("late", *(f"stray{n}" for n in range(9))))["kept"] == ["late"]


@pytest.mark.parametrize("what", ["a hold", "another collector", "VACUUM FULL"])
def test_a_large_condemn_notices_what_came_between(journal, rival, meanwhile, sql, url, what):
    accepted(journal, *map(c.retire, NAMES[:20]), c.condemn(KEYS[0]))
    actions = {
        "a hold": lambda: accepted(rival, c.hold()),
        "another collector": lambda: accepted(rival, c.condemn(*KEYS[5:15])),
        "VACUUM FULL": lambda: sql.execute("VACUUM FULL ledger_state.keys"),
    }
    drafts = meanwhile(actions[what])
    assert accepted(journal, c.condemn(*KEYS[1:20]))["kept"] == KEYS[1:20] * (what == "a hold")
    assert len(drafts) == 2
    assert shown(sql, "count(*) FILTER (WHERE state = 'protected')", "protection") == [(20,)]
    assert verify("run", url).ok


def test_a_large_condemn_is_not_outdated_by_keys_that_are_let_go_beside_its_own(journal, rival, meanwhile):
    accepted(journal, *map(c.retire, NAMES[::2]))
    drafts = meanwhile(lambda: accepted(rival, *map(c.retire, NAMES[1::2])))
    assert accepted(journal, c.condemn(*KEYS[::2]))["kept"] == []
    assert len(drafts) == 1


def test_a_command_on_the_whole_run_does_not_starve(journal, rival, meanwhile, sql):
    drafts = meanwhile(*(lambda n=n: accepted(rival, c.admit(f"new{n}")) for n in range(100)))
    accepted(journal, c.reshard(["s0"]))
    assert len(drafts) == 3
    assert_whole_log(sql, 123 + 3 + 1)


def test_a_run_that_is_closed_meanwhile_takes_no_draft(journal, meanwhile, sql):
    meanwhile(lambda: sql.execute("UPDATE ledger_state.runs SET mode = 'removing'"))
    refused(journal, "run_read_only", c.admit("new"))
    assert_whole_log(sql, 123)


def test_a_draft_that_read_damaged_rows_does_not_outlast_their_repair(journal, meanwhile, sql, url):
    sql.execute("DELETE FROM ledger_state.claims WHERE rollout = 'r0'")
    with Database(url) as database:
        meanwhile(lambda: rebuild(database, "run"))
        accepted(journal, c.seal("r0", "row", 4))


@pytest.mark.parametrize("level", ["repeatable read", "serializable"])
def test_the_servers_default_isolation_does_not_hide_the_last_holders_events(url, sql, database, meanwhile, level):
    sql.execute(f"ALTER DATABASE {database} SET default_transaction_isolation = '{level}'")
    with journal_on(url) as journal, journal_on(url) as rival, psycopg.connect(url) as check:
        assert check.execute("SHOW transaction_isolation").fetchone() == (level,)
        accepted(journal, c.start())
        meanwhile(lambda: accepted(rival, c.admit("r")))
        refused(journal, "rollout_exists", c.admit("r"))
