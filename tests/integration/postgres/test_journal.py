"""The log's own guarantees, and what a batch costs."""

import json
import os
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psycopg
import pytest

from prefix_ledger.core import errors
from prefix_ledger.postgres import log
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.write.journal import Journal
from prefix_ledger.postgres.write.messages import Messenger, Sql
from prefix_ledger.postgres.write.transaction import COMMIT
from tests.support.commands import Commands, accepted, entry, refused
from tests.support.journals import assert_whole_log, journal_on, shown
from tests.support.processes import spawn_cli

c = Commands()


@pytest.fixture
def journal(url):
    with journal_on(url) as journal:
        yield journal


def test_not_even_a_superuser_can_change_the_log(journal, sql):
    accepted(journal, c.start())
    changes = [
        "UPDATE {} SET id = id",
        "DELETE FROM {}",
        "TRUNCATE {}",
        "MERGE INTO {} USING (SELECT) AS s ON true WHEN MATCHED THEN DELETE",
    ]
    for role in ("origin", "replica"):
        sql.execute(f"SET session_replication_role = {role}")
        for change in changes:
            for table in ("ledger_state.events", "ledger_state.writers"):
                with pytest.raises(psycopg.errors.InsufficientPrivilege, match="append-only"):
                    sql.execute(change.format(table))
    assert_whole_log(sql, 1)


def test_concurrent_processes_leave_no_gap_at_any_moment(url, journal, sql):
    runs = [Commands("a"), Commands("b")]
    accepted(journal, *(run.start() for run in runs))
    gaps = "SELECT run FROM ledger.events GROUP BY run HAVING count(*) <> max(position)"

    def converse(number, process):
        for step in range(40):
            order = runs if number % 2 else runs[::-1]  # opposite orders would deadlock a naive writer
            process.stdin.write("".join(json.dumps(run.admit(f"{number}.{step}")) + "\n" for run in order))
            process.stdin.flush()
            assert all(json.loads(process.stdout.readline())["ok"] for _ in order)
            assert sql.execute(gaps).fetchall() == []

    with ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        processes = [stack.enter_context(spawn_cli("apply", "-", "--url", url, **pipes)) for _ in range(4)]
        list(pool.map(converse, range(4), processes))
    for run in runs:
        assert_whole_log(sql, 161, run.run)
    assert len(shown(sql, "DISTINCT pid", "events", "a")) == 5


def test_of_rivals_for_one_thing_exactly_one_wins(url):
    together = threading.Barrier(6)

    def rival(_):
        with journal_on(url) as journal:
            together.wait(60)
            return [journal.apply([each])[0] for each in (c.start(), c.admit("r"), c.join(id="shared"))]

    with ThreadPoolExecutor(6) as pool:
        starts, admits, joins = zip(*pool.map(rival, range(6)), strict=True)
    assert sorted(answer.get("code", "") for answer in starts) == ["", *["run_exists"] * 5]
    assert sorted(answer.get("code", "") for answer in admits) == ["", *["rollout_exists"] * 5]
    assert {answer["incarnation"] for answer in joins} == {1}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_and_its_parent_do_not_share_a_connection(url, sql):
    backend = "SELECT pg_backend_pid()"

    def backends():
        with journal.locked("run") as transaction:
            return {transaction.run([(backend, None)])[0][0][0], database.rows(backend)[0][0]}

    with Database(url) as database, Journal(database) as journal:
        accepted(journal, c.start())
        parents = backends()
        with journal.locked("other"):  # the child inherits a lock that no thread of its own will release
            if not (child := os.fork()):
                try:
                    with ThreadPoolExecutor(4) as pool:
                        list(pool.map(lambda n: accepted(journal, c.admit(f"child{n}")), range(20)))
                    shared = backends() & parents
                    journal.close()
                    database.close()
                    os._exit(len(shared))
                finally:
                    os._exit(9)
        for number in range(20):
            accepted(journal, c.admit(f"parent{number}"))
        assert os.waitpid(child, 0)[1] == 0
        assert backends() == parents
    assert_whole_log(sql, 41)
    assert shown(sql, "DISTINCT pid", "events") == sorted([(child,), (os.getpid(),)])


@pytest.mark.parametrize(("op", "version"), [("teleport", 1), ("hold", 2)])
def test_an_event_from_the_future_stops_its_reader(journal, sql, op, version):
    accepted(journal, c.start())
    row = sql.execute(
        "INSERT INTO ledger_state.events (run, version, position, writer, launch, op, id, data, answer) "
        """SELECT id, %s, 2, 0, 1, %s, 'x', '{}', '{"ok": true}' FROM ledger_state.runs """
        f"RETURNING {', '.join(log.EVENT_COLUMNS)}",
        [version, op],
    ).fetchone()
    for read in (lambda: log.event_from("run", row), lambda: journal.apply([c.hold(id="x")])):
        with pytest.raises(errors.SchemaMismatch, match=f"event 2 is of type '{op}', version {version}.*Upgrade"):
            read()


@pytest.mark.parametrize("mode", ["imported", "archived"])
def test_a_run_that_is_not_live_takes_no_command(journal, sql, mode):
    accepted(journal, c.start())
    sql.execute("UPDATE ledger_state.runs SET mode = %s", [mode])
    for command in (c.start(), c.admit("r"), c.condemn("k")):
        refused(journal, "run_read_only", command)
    assert_whole_log(sql, 1)


def test_a_batch_that_the_server_fails_leaves_nothing_and_the_journal_goes_on(journal, sql):
    accepted(journal, c.start())
    sql.execute("ALTER TABLE ledger_state.holds ADD CHECK (name <> 'secret')")
    with pytest.raises(errors.DatabaseRefused) as raised:
        journal.apply([c.admit("r"), c.restore(from_scratch=True), c.hold("secret")])
    assert "secret" not in str(raised.value)
    accepted(journal, c.admit("r"))
    assert_whole_log(sql, 2)


def test_a_retry_needs_no_right_to_change_a_table(url, journal):
    accepted(journal, c.start(), c.condemn("k", id="once"))
    with journal_on(f"{url}&options=-crole%3Dpg_read_all_data") as reader:
        assert accepted(reader, c.condemn("k", id="once"))["condemned"] == ["k"]
        with pytest.raises(errors.DatabaseRefused, match="permission denied"):
            reader.apply([c.hold()])


def test_a_batch_may_name_any_number_of_runs(journal, sql):
    runs = [Commands(f"run{n}") for n in range(70)]
    accepted(journal, *(run.start() for run in runs), *(run.admit("r") for run in runs))
    assert sql.execute("SELECT count(*), max(position) FROM ledger.events").fetchone() == (140, 2)


def test_a_batch_takes_as_many_statements_whatever_its_size(journal, sql, monkeypatch):
    sent, render = [], Messenger.render
    monkeypatch.setattr(Messenger, "render", lambda self, statement: sent.append(statement) or render(self, statement))

    def cost(name, commands):
        run = Commands(name)
        accepted(journal, run.start())
        sent.clear()
        steps = lambda r: [run.admit(r, id=r), run.begin(r), run.cut(r, r), run.seal(r, f"t{r}", 4)]  # noqa: E731
        accepted(journal, *(command for n in range(commands // 4) for command in steps(f"r{n}")))
        assert_whole_log(sql, 1 + commands, name)
        return len(sent), len(shown(sql, "DISTINCT at", "events", name)) - 1

    statements, _ = cost("small", 4)
    assert cost("large", 8192) == (statements, 1)
    assert cost("too-large", 16_388)[1] == 2


@pytest.mark.parametrize("used", ["id in the batch", "id before", "key in the batch", "key before", "key condemned"])
def test_a_large_batch_notices_the_one_id_or_key_that_is_not_new(journal, used):
    names = [f"r{n}" for n in range(1500)]
    accepted(journal, c.start(), *(each for name in [*names, "old"] for each in (c.admit(name), c.begin(name))))
    cuts = [c.cut(name, f"pack#{n}", id=f"client.{n:04}") for n, name in enumerate(names)]
    field, _, when = used.partition(" ")
    if when == "in the batch":
        cuts[-7][field] = cuts[3][field]
    elif when == "before":
        accepted(journal, {**c.cut("old", "elsewhere"), field: cuts[-7][field]})
    else:
        accepted(journal, c.condemn(cuts[-7]["key"]))
    refused = {n - len(cuts): answer["code"] for n, answer in enumerate(journal.apply(cuts)) if not answer["ok"]}
    assert refused == {-7: "id_conflict" if field == "id" else "key_reused"}


def test_a_large_condemn_keeps_what_is_protected_among_a_packs_members(journal, sql):
    names = [f"r{n}" for n in range(200)]
    steps = (each for n, r in enumerate(names) for each in (c.admit(r), c.begin(r), c.cut(r, f"pack#{n}", bytes=n)))
    accepted(journal, c.start(), c.join(), *steps, *map(c.retire, names[:100]))
    accepted(journal, *c.save(1, [entry(name, 4) for name in names[100:]]), *map(c.retire, names[100:150]))
    keys = [f"pack#{n}" for n in range(1, 202)]
    accepted(journal, c.hold())
    assert accepted(journal, c.condemn(*keys))["kept"] == keys
    accepted(journal, c.hold(held=False))
    for _ in ("first", "again"):
        assert accepted(journal, c.condemn(*keys))["kept"] == keys[99:199]
    accepted(journal, c.deleted(*keys[:49], "pack#201"))
    totals = "SELECT state, kind, count(*), sum(bytes) FROM ledger.protection GROUP BY 1, 2 ORDER BY 1, 2"
    assert sql.execute(totals).fetchall() == [
        ("collectable", "chunk", 1, 0),
        ("condemned", "chunk", 50, sum(range(50, 100))),
        ("condemned", "orphan", 1, None),
        ("deleted", "chunk", 49, sum(range(50))),
        ("deleted", "orphan", 1, None),
        ("protected", "chunk", 100, sum(range(100, 200))),
    ]


def test_sql_and_python_agree_on_which_keys_are_numbered(journal, sql):
    endings = ["", "0", "1", "01", "1#2", "7", "8", "255", "256", "300", "999999999", "1000000000", "\u0663"]
    keys = ["a", "#5", "##5", "a 1", "é#3", *(f"a#{ending}" for ending in endings)]
    accepted(journal, c.start(), c.condemn(*keys))
    for done, key in enumerate(keys, 1):
        accepted(journal, c.deleted(key))
        expected = {each: "deleted" if each in keys[:done] else "condemned" for each in keys}
        for view in ("protection", "deletions"):
            assert dict(sql.execute(f"SELECT key, state FROM ledger.{view}").fetchall()) == expected
        assert dict(sql.execute("SELECT state, keys FROM ledger.storage").fetchall()) == Counter(expected.values())


ROWS_READ = """
SELECT relname::text, pg_stat_get_xact_tuples_returned(oid), pg_stat_get_xact_blocks_fetched(oid) FROM pg_class
WHERE relnamespace = 'ledger_state'::regnamespace
"""


def generate(run, names):
    steps = lambda r: [run.admit(r, "s1", id=r), run.begin(r), run.cut(r, f"{r}/0"), run.cut(r, f"{r}/1", 4)]  # noqa: E731
    return [command for name in names for command in steps(name)]


def grow(journal, run, size):
    """Fills every table that a run's size shows in, all on shard s1."""
    names = [f"big{n}" for n in range(size)]
    accepted(journal, run.start(["s0", "s1"]), run.join(), run.join("s1"), *generate(run, names))
    index = [entry(name, 8) for name in names]
    accepted(journal, run.prepare(), run.fragment(), run.fragment(1, "s1", index), run.commit())
    accepted(journal, *(run.retire(name) for name in names[::3]), run.condemn(*(f"orphan{n}" for n in range(size))))


@pytest.mark.slow
@pytest.mark.parametrize(
    "statistics", ["none", "of empty tables", "of a tiny run", "of another run", "of a run that is gone", "current"]
)
def test_a_small_batch_reads_little_of_a_large_run(url, sql, monkeypatch, statistics):
    for (table,) in sql.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'ledger_state'").fetchall():
        sql.execute(f"ALTER TABLE ledger_state.{table} SET (autovacuum_enabled = false)")
    with journal_on(url) as journal:
        if size := {"of a tiny run": 2, "of another run": 600}.get(statistics):
            grow(journal, Commands("old"), size)
        if statistics == "of a run that is gone":  # pages without rows: every table then seems to have one row
            old = Commands("old")
            grow(journal, old, 300)
            accepted(
                journal, old.finish(), old.release(), old.condemn(*(f"big{n}/{k}" for n in range(300) for k in "01"))
            )
            sql.execute("VACUUM (ANALYZE, TRUNCATE false)")
        elif statistics.startswith("of"):
            sql.execute("VACUUM ANALYZE")
        grow(journal, c, 900)
        if statistics == "current":
            sql.execute("ANALYZE")

    read, exchange, probe = {}, Messenger.exchange, [Sql(ROWS_READ.encode())]

    def measured(self, statements, opening=b""):
        """The server's counters hold only within a transaction, so each message reads them before and after."""
        end = statements.index(COMMIT) if COMMIT in statements else len(statements)
        before, *rows = exchange(self, [*probe, *statements[:end], *probe, *statements[end:]], opening)
        for (name, *old), (_, *new) in zip(before, rows.pop(end), strict=True):
            read[name] = [so_far + b - a for so_far, a, b in zip(read.get(name, (0, 0)), old, new, strict=True)]
        return rows

    monkeypatch.setattr(Messenger, "exchange", measured)
    batches = [
        [c.admit("new", id="new"), c.begin("new"), c.cut("big1", "k", 8), c.seal("big2", "t", 8), c.complete("big2")],
        [c.supersede("big4"), c.consume("big4", attempt=2), c.retire("big5"), c.supersede("big7", carry=False)],
        [c.condemn("big0/0", "big1/0", "stray"), c.deleted("orphan7"), c.hold()],
        [c.prepare(), c.fragment(2, calls=[entry("new")]), c.join()],
    ]
    for batch in batches:
        read.clear()
        with journal_on(url) as journal:
            accepted(journal, *batch)
        assert sum(rows for rows, _ in read.values()) > 0
        assert {name: (rows, blocks) for name, (rows, blocks) in read.items() if rows > 60 or blocks > 100} == {}
    read.clear()
    with journal_on(url) as journal:
        accepted(journal, c.restore())
    assert max(rows for rows, _ in read.values()) < 10 * 900  # each key looks up its rollout's capture

    with psycopg.connect(url) as reader:
        assert len(shown(reader, "state", "protection")) + len(shown(reader, "state", "calls")) > 3 * 900
        assert {name: rows for name, rows, _ in reader.execute(ROWS_READ) if rows > 10 * 900} == {}
