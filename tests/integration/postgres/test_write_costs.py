"""What a write costs in rows that the server handles, a count that does not depend on how busy the machine is."""

import pytest

from prefix_ledger.postgres.queries.contacts import Contacts
from prefix_ledger.postgres.write.append import Appender
from prefix_ledger.postgres.write.journal import prepare
from prefix_ledger.postgres.write.run_row import RunRow
from tests.support.commands import Commands, accepted, entry
from tests.support.journals import journal_on

YOUNG, OLD = 10, 1000
ROWS_HANDLED = """
SELECT sum(pg_stat_get_xact_tuples_returned(oid) + pg_stat_get_xact_tuples_inserted(oid)
    + pg_stat_get_xact_tuples_updated(oid) + pg_stat_get_xact_tuples_deleted(oid))::bigint
FROM pg_class WHERE relnamespace = 'ledger_state'::regnamespace
"""


def life(c, name, version=0):
    cut, seal = c.cut(name, f"{name}#0"), c.seal(name, f"{name}#1", prefix=4, weight_version=version)
    return [c.admit(name), c.begin(name), cut, seal, c.complete(name), c.retire(name)]


def every_kind_of_write(run):
    """For a run whose redo log holds all its past, and whose keys no collector has visited."""
    first, second, third = (Commands(run, launch) for launch in (1, 2, 3))
    pack = [f"pack#{number}" for number in range(70)]
    yield from life(first, "retired")
    yield from (first.admit("long"), first.begin("long"), *(first.cut("long", key, n, 1) for n, key in enumerate(pack)))
    yield from (first.supersede("long", carry=False), first.condemn(*pack), first.condemn("past0#1"))
    yield from (first.deleted(*pack), *first.save(1), *life(first, "newer", version=2))
    yield from (first.admit("live"), first.begin("live"), first.cut("live", "chunk"))
    yield from (first.restore(forward=True), second.join(), second.consume("live", attempt=2))
    yield from second.save(2, [entry("live", 4, attempt=2)], weight_version=1)
    yield from (second.restore(), third.join(), third.reshard(["s0", "s1"]), third.hold(), third.finish())


def rows_handled(journal, command):
    with journal.locked(command["run"]) as transaction:
        appender = Appender(transaction, RunRow.find(transaction, command["run"]), 1, Contacts())
        [[(before,)]] = transaction.run([(ROWS_HANDLED, None)])
        [answer] = appender.append([prepare(command)])
        [[(after,)]] = transaction.run([(ROWS_HANDLED, None)])
    assert answer["ok"], command
    return after - before


@pytest.mark.parametrize("upkeep", ["VACUUM", "VACUUM ANALYZE"])
def test_ending_a_redo_costs_no_more_for_an_uncollected_past(url, sql, upkeep):
    costs = {}
    with journal_on(url) as journal:
        for run, rollouts in (("young", YOUNG), ("old", OLD)):
            first, second = Commands(run), Commands(run, launch=2)
            past = (each for n in range(rollouts) for each in life(first, f"past{n}"))
            accepted(journal, first.start(redo=True), first.join(), *past, *first.save())
            accepted(journal, *life(first, "newer", version=2), first.restore(forward=True))
            sql.execute(upkeep)
            commands = (second.end_redo(unversioned={"after": 0, "up_to": 0}), second.withdraw("newer", attempt=2))
            costs[run] = sum(rows_handled(journal, command) for command in commands)
    assert 0 < costs["old"] < costs["young"] + OLD // 10


@pytest.mark.parametrize("upkeep", ["VACUUM", "VACUUM ANALYZE"])
def test_no_write_costs_more_for_a_long_redo_log_or_an_uncollected_past(url, sql, upkeep):
    costs = {}
    with journal_on(url) as journal:
        for run, rollouts in (("young", YOUNG), ("old", OLD)):
            c = Commands(run)
            accepted(journal, c.start(redo=True), c.join(), *(e for n in range(rollouts) for e in life(c, f"past{n}")))
            sql.execute(upkeep)  # dead rows would count too
            costs[run] = [(command["op"], rows_handled(journal, command)) for command in every_kind_of_write(run)]
    assert all(rows > 0 for _, rows in costs["young"])
    pairs = zip(costs["young"], costs["old"], strict=True)
    assert [(op, young, old) for (op, young), (_, old) in pairs if old > young + OLD // 10] == []
