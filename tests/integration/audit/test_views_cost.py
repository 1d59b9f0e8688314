"""What the views cost, in rows that the server handles: a count that does not depend on how busy the machine is."""

import json
from functools import partial

import pytest

from prefix_ledger.audit.admin import retention
from prefix_ledger.audit.live.public_views import RunViews, read_run
from prefix_ledger.audit.live.status import status
from prefix_ledger.audit.live.why import why
from prefix_ledger.postgres.database import Database
from tests.support.commands import Commands, accepted, entry
from tests.support.journals import journal_on
from tests.support.operations import select

GROUP = 8
YOUNG, OLD = 40, 160
EXPLAIN_EVERYTHING = """
LOAD 'auto_explain';
SET LOCAL auto_explain.log_min_duration = 0; SET LOCAL auto_explain.log_nested_statements = on;
SET LOCAL auto_explain.log_analyze = on; SET LOCAL auto_explain.log_timing = off;
SET LOCAL auto_explain.log_format = json; SET LOCAL auto_explain.log_level = notice; SET LOCAL log_min_messages = fatal
"""


def training(run, steps, redo=False):
    """Each step saves a group in mid-call, and every fifth then crashes. The live state stays the same size."""
    c = Commands(run)
    yield from (c.start(keep=1, redo=redo), c.join())
    for step in range(1, steps + 1):
        names, attempt = [f"r{step}.{n}" for n in range(GROUP)], 1
        for name in names:
            yield from (c.admit(name), c.begin(name), c.cut(name, f"{name}/chunk"))
        yield from c.save(step, [entry(name, 4) for name in names])
        if step > 1:
            keys = [f"r{step - 1}.{n}/{kind}" for n in range(GROUP) for kind in ("chunk", "row")]
            yield from (c.condemn(*keys), c.deleted(*keys))
        if step % 5 == 0:
            c, attempt = Commands(run, c.launch + 1), 2
            yield from (c.restore(forward=redo), c.join(), *(c.consume(name, attempt=2) for name in names))
        for name in names:
            yield from (c.seal(name, f"{name}/row", prefix=4, attempt=attempt), c.retire(name))


@pytest.fixture(scope="module", params=["VACUUM", "VACUUM ANALYZE"])
def cost(request, module_url):
    if not select(module_url, "SELECT run FROM ledger.runs"):
        with journal_on(module_url) as journal:
            accepted(journal, *training("young", YOUNG), *training("old", OLD))
    select(module_url, request.param)  # dead rows would count too
    with Database(module_url) as database:
        yield partial(rows_handled, database)


def rows_handled(database, run, reader):
    plans = []

    def note(notice):
        plans.append(json.loads(notice.message_primary.partition("plan:")[2])["Plan"])

    with database.snapshot() as connection:
        driver = connection.connection.dbapi_connection
        driver.execute(EXPLAIN_EVERYTHING)
        driver.add_notice_handler(note)
        reader(RunViews(connection, run))
        driver.execute("SELECT WHERE false")  # a plan is only reported when the next statement starts
        driver.remove_notice_handler(note)
    assert plans
    total = 0
    while plans:
        node = plans.pop()
        plans += node.get("Plans", [])
        total += node["Actual Loops"] * sum(v for n, v in node.items() if n.startswith(("Actual Rows", "Rows Removed")))
    return total


@pytest.mark.parametrize(
    "reader",
    [status, partial(why, name="r7.0/chunk"), partial(why, name="r7.0")],
    ids=["status", "why a key", "why a rollout"],
)
def test_status_and_why_cost_no_more_in_an_older_run(cost, reader):
    assert cost("old", reader) <= 1.1 * cost("young", reader) < 2000


def as_in_psql(source):
    def reader(views):
        views.rows("SELECT set_config('enable_seqscan', 'on', true)")
        views.rows(f"SELECT * FROM ledger.{source}")

    return reader


LOOK_UPS = [
    *(f"{view} WHERE run = :run" for view in ("runs", "shards", "holders", "holds", "refusals")),
    *(f"{view} WHERE run = :run AND key = 'r7.0/chunk'" for view in ("protection", "deletions")),
    *(f"{view} WHERE run = :run AND rollout = 'r7.0'" for view in ("events", "protection", "deletions")),
    *(f"{view} WHERE run = :run AND checkpoint = 7" for view in ("checkpoints", "fragments")),
    "events WHERE run = :run AND position = 7",
    "checkpoints WHERE run = :run AND retained",
    "storage WHERE run = :run AND state <> 'deleted'",
]


def test_look_ups_by_run_rollout_or_key_use_indexes(cost):
    """The limit allows for a scan of a table of a few pages, and not of the log or the tombstones."""
    costs = {query: cost("old", as_in_psql(query)) for query in LOOK_UPS}
    assert {query: rows for query, rows in costs.items() if rows > 500} == {}


def test_key_history_and_one_launchs_recoveries_do_not_read_the_whole_log(cost, module_url):
    [run] = select(module_url, "SELECT position FROM ledger.runs WHERE run = 'old'")
    for source in ("key_history(:run, 'r5.0/chunk')", "recoveries WHERE run = :run AND launch = 3"):
        assert cost("old", as_in_psql(source)) < run["position"]


@pytest.mark.parametrize("view", ["violations", "recoveries"])
def test_the_views_that_read_the_log_grow_in_step_with_it(cost, view):
    reader = as_in_psql(f"{view} WHERE run = :run")
    assert cost("old", reader) < 1.3 * OLD / YOUNG * cost("young", reader)


def test_going_forward_keeps_status_flat_and_the_logs_views_linear(url):
    with journal_on(url) as journal:
        accepted(journal, *training("young", YOUNG, redo=True), *training("old", OLD, redo=True))
    select(url, "VACUUM ANALYZE")
    with Database(url) as database:
        assert rows_handled(database, "old", status) <= 1.1 * rows_handled(database, "young", status)
        for view in ("violations", "recoveries"):
            reader = as_in_psql(f"{view} WHERE run = :run")
            assert rows_handled(database, "old", reader) < 1.3 * OLD / YOUNG * rows_handled(database, "young", reader)


def test_the_drift_in_status_does_not_read_the_redos_of_earlier_launches(url):
    def with_ended_redos(run, steps):
        for command in training(run, steps, redo=True):
            if command["op"] == "consume" and command["rollout"].endswith(".0"):
                yield Commands(run, command["launch"]).end_redo(evidence={"drift": 0.5})
            yield {**command, "evidence": {"drift": 0.1}} if command["op"] == "retire" else command

    with journal_on(url) as journal:
        accepted(journal, *with_ended_redos("young", YOUNG), *with_ended_redos("old", OLD))
    select(url, "VACUUM ANALYZE")
    with Database(url) as database:
        assert read_run(database, "old", status)["drift"] == {"latest": 0.1, "highest": 0.5}
        assert rows_handled(database, "old", status) <= 1.1 * rows_handled(database, "young", status)


def test_an_end_redo_that_names_many_rollouts_is_not_read_again_for_each(url):
    def ended_early(run, count):
        one, two, names = Commands(run), Commands(run, launch=2), [f"r{n}" for n in range(count)]
        yield one.start(redo=True)
        for name in names:
            yield from (one.admit(name), one.begin(name), one.seal(name, name, weight_version=5), one.retire(name))
        yield from (one.restore(forward=True), two.join(), two.end_redo(1), *two.save(weight_version=2))
        yield from (two.condemn(*names), two.restore())

    with journal_on(url) as journal:
        accepted(journal, *ended_early("few", 100), *ended_early("many", 400))
    select(url, "VACUUM ANALYZE")
    with Database(url) as database:
        for view in ("violations", "recoveries"):
            reader = as_in_psql(f"{view} WHERE run = :run")
            assert rows_handled(database, "many", reader) < 1.3 * 4 * rows_handled(database, "few", reader)


def test_status_and_a_preview_stay_linear_under_statistics_from_a_quiet_moment(url):
    c, names = Commands("wide"), [f"r{n}" for n in range(400)]
    with journal_on(url) as journal:
        accepted(journal, *training("earlier", 20))
        select(url, "VACUUM ANALYZE")
        started = (each for name in names for each in (c.admit(name), c.begin(name), c.cut(name, name)))
        accepted(journal, c.start(), c.join(), *started, *c.save(1, [entry(name, 4) for name in names]))
        accepted(journal, *map(c.retire, names[1:]))
    with Database(url) as database:
        for reader in (status, retention.finish):
            assert rows_handled(database, "wide", reader) < 50 * len(names)


def test_condemned_keys_cost_in_step_with_their_number_under_statistics_from_a_quiet_moment(url):
    old, c = Commands("old"), Commands("new")
    deleted, waiting = [f"chunk#{n}" for n in range(20_000)], [f"plain/{n}" for n in range(5000)]
    with journal_on(url) as journal:
        accepted(journal, old.start(), old.condemn(*deleted), old.deleted(*deleted[1:]))
        select(url, "VACUUM ANALYZE")
        accepted(journal, c.start(), c.condemn(*waiting))
    with Database(url) as database:
        assert rows_handled(database, "new", as_in_psql("protection WHERE run = :run")) < 200 * len(waiting)
        for live in ("storage WHERE state <> 'deleted'", "protection WHERE state IN ('protected', 'collectable')"):
            assert rows_handled(database, "old", as_in_psql(f"{live} AND run = :run")) < len(waiting) + 100


def test_look_ups_among_the_collected_chunks_of_flushes_use_indexes(url):
    c, names = Commands("run"), [f"r{n}" for n in range(500)]
    cuts = [c.cut(name, f"pack{at}#{n}", 4 * at) for at in range(6) for n, name in enumerate(names)]
    keys = [cut["key"] for cut in cuts]
    with journal_on(url) as journal:
        accepted(journal, c.start(), *map(c.admit, names), *map(c.begin, names), *cuts, *map(c.retire, names))
        accepted(journal, c.condemn(*keys), c.deleted(*keys))
    select(url, "VACUUM ANALYZE")
    by_rollout = [f"{view} WHERE run = :run AND rollout = 'r7'" for view in ("events", "protection", "deletions")]
    by_key = [f"{function}(:run, 'pack3#7')" for function in ("find_keys", "key_history")]
    readers = [*map(as_in_psql, by_rollout + by_key), status, partial(why, name="pack3#7"), partial(why, name="r7")]
    with Database(url) as database:
        assert max(rows_handled(database, "run", reader) for reader in readers) < len(names)
