"""The same work in a run with a long past and in a young one, and with many sealed turns and with one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial

import psycopg

from benchmarks.harness import Bench, in_turn, report_cost, timed
from benchmarks.traffic import Traffic
from prefix_ledger.audit.live.public_views import read_run
from prefix_ledger.audit.live.status import status
from prefix_ledger.audit.live.why import why
from prefix_ledger.gc import collect

# Appending ten million events would take most of the benchmarks' time. So one whole life of some rollouts is lived for
# real, and the rows that it leaves for ever are copied to later positions under other names.
_COPY_THE_PAST = (
    """INSERT INTO ledger_state.events
    SELECT run, version, position - 2 + %(shift)s, now(), writer, launch, op, code, %(tag)s || rollout, call,
        %(tag)s || id, data, answer, cut_digest, cut_nth, cut_attempt, cut_offset, cut_tokens, cut_bytes, cut_weights
    FROM ledger_state.events WHERE position BETWEEN 3 AND %(end)s""",
    """INSERT INTO ledger_state.flushes
    SELECT run, cuts, position - 2 + %(shift)s, incarnation, first_member, overlay(pack PLACING %(tag)s FROM 7),
        %(tag)s || first_id, %(tag)s || last_id
    FROM ledger_state.flushes WHERE position <= %(end)s""",
    """INSERT INTO ledger_state.chunk_tombstones
    SELECT run, %(tag)s || rollout, ground, condemned - 2 + %(shift)s, died - 2 + %(shift)s,
        ARRAY(SELECT position - 2 + %(shift)s FROM unnest(recorded) AS position)
    FROM ledger_state.chunk_tombstones WHERE condemned <= %(end)s""",
    """INSERT INTO ledger_state.tombstones
    SELECT run, overlay(key PLACING %(tag)s FROM 7), kind, ground, condemned - 2 + %(shift)s,
        %(tag)s || rollout, call, checkpoint, bytes, recorded - 2 + %(shift)s, died - 2 + %(shift)s
    FROM ledger_state.tombstones WHERE condemned <= %(end)s""",
    """INSERT INTO ledger_state.deletions
    SELECT run, overlay(stem PLACING %(tag)s FROM 7), position - 2 + %(shift)s, bitmap
    FROM ledger_state.deletions WHERE position <= %(end)s""",
    """INSERT INTO ledger_state.retired
    SELECT run, %(tag)s || rollout, position - 2 + %(shift)s FROM ledger_state.retired WHERE position <= %(end)s""",
    """INSERT INTO ledger_state.checkpoints
    SELECT run, checkpoint + %(saves)s, launch, label, weight_version, meta, parent, prepared - 2 + %(shift)s, lineage,
        state, pinned, committed - 2 + %(shift)s, ended - 2 + %(shift)s
    FROM ledger_state.checkpoints WHERE ended <= %(end)s""",
    """INSERT INTO ledger_state.fragments
    SELECT run, checkpoint + %(saves)s, shard, position - 2 + %(shift)s, digest FROM ledger_state.fragments
    WHERE checkpoint IN (SELECT checkpoint FROM ledger_state.checkpoints WHERE ended <= %(end)s)""",
)
_SAVES_PER_LIFE = 40
_OF_A_ROLLOUT = "SELECT * FROM ledger.events WHERE run = 'job' AND rollout = :name"


@contextmanager
def _own_database(bench: Bench) -> Iterator[Traffic]:
    with bench.database() as url, closing(Traffic(url, "job", bench.new_folder())) as traffic:
        yield traffic


def _live_one_life(traffic: Traffic, calls: int) -> None:
    traffic.open_calls(calls)
    for _ in range(6):
        traffic.flush()
    traffic.seal()
    traffic.retire()
    for _ in range(_SAVES_PER_LIFE):
        traffic.checkpoint()
    collect(traffic.database.url)


def _age(url: str, events: int) -> int:
    with psycopg.connect(url, autocommit=True) as sql:
        end = position = sql.execute("SELECT max(position) FROM ledger_state.events").fetchall()[0][0]
        saves = 0
        while position < events:
            saves += _SAVES_PER_LIFE
            for statement in _COPY_THE_PAST:
                sql.execute(statement, {"end": end, "shift": position, "saves": saves, "tag": f"{saves:05x}"})
            position += end - 2
        sql.execute("UPDATE ledger_state.runs SET last_checkpoint = last_checkpoint + %s", [saves])
        sql.execute("VACUUM ANALYZE")
        sql.execute("CHECKPOINT")
    return int(position)


def _one_step(traffic: Traffic, calls: int) -> dict[str, float]:
    """Seconds for each kind of work, with the same live state every time."""
    traffic.open_calls(calls)
    cuts = traffic.cuts()
    ask = partial(read_run, traffic.database, traffic.run)
    work: dict[str, Callable[[], object]] = {
        "Cuts": lambda: traffic.flush(cuts),
        "A checkpoint": traffic.checkpoint,
        "A restore": traffic.restore,
        "`status`": lambda: ask(status),
        "`why`": lambda: [ask(partial(why, name=cut["key"])) for cut in cuts[:20]],
    }
    seconds = {name: timed(each) for name, each in work.items()}
    traffic.retire()
    seconds["A collector pass"] = timed(lambda: collect(traffic.database.url))
    seconds["`why` of a key afterwards"] = timed(lambda: [ask(partial(why, name=cut["key"])) for cut in cuts[:20]])
    seconds["A rollout's events"] = timed(
        lambda: [traffic.database.rows(_OF_A_ROLLOUT, {"name": cut["rollout"]}) for cut in cuts[:20]]
    )
    return seconds


def _old_against_young(bench: Bench) -> None:
    calls, events, rounds = bench.size((8192, 10_000_000, 15), (16, 600, 1))
    with _own_database(bench) as old, _own_database(bench) as young:
        _live_one_life(old, calls)
        _live_one_life(young, calls)
        _age(young.database.url, 0)
        age = _age(old.database.url, events)
        olds, youngs = in_turn(rounds, partial(_one_step, old, calls), partial(_one_step, young, calls))
    for name in olds[0]:
        what = f"{name} after {age:,} events, against a young run"
        report_cost(what, [step[name] for step in olds], [step[name] for step in youngs])


def _many_turns_against_one(bench: Bench) -> None:
    calls, turns, rounds = bench.size((2048, 64, 15), (8, 3, 1))
    with _own_database(bench) as many, _own_database(bench) as one:
        for traffic, sealed in ((many, turns), (one, 1)):
            traffic.open_calls(calls)
            for turn in range(sealed):
                traffic.seal()
                traffic.begin(f"turn-{turn + 1}")

        def save(traffic: Traffic) -> float:
            cuts = traffic.cuts()
            return timed(lambda: traffic.flush(cuts)) + timed(traffic.checkpoint)

        ours, theirs = in_turn(rounds, partial(save, many), partial(save, one))
    report_cost(f"A checkpoint of {calls:,} rollouts with {turns} sealed turns each, against one turn", ours, theirs)


def run(bench: Bench) -> None:
    _many_turns_against_one(bench)
    _old_against_young(bench)
