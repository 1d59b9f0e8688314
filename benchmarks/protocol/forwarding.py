"""A restore that goes forward: against one that rolls back, and in an old run that no collector has visited."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial

import psycopg

from benchmarks.harness import Bench, in_turn, report_cost, timed
from benchmarks.traffic import Traffic


@contextmanager
def _own_database(bench: Bench, *, redo: bool) -> Iterator[Traffic]:
    with bench.database() as url, closing(Traffic(url, "job", bench.new_folder(), redo=redo)) as traffic:
        yield traffic


def _generate(traffic: Traffic, rollouts: int) -> None:
    traffic.open_calls(rollouts)
    traffic.seal()


def _restore(traffic: Traffic, *, forward: bool) -> float:
    """Its seconds, given that it leaves every rollout live with its sealed call."""
    with psycopg.connect(traffic.database.url, autocommit=True) as sql:
        sql.execute("VACUUM ledger_state.keys, ledger_state.rollouts, ledger_state.claims")  # of the round before
        seconds = traffic.relaunch(forward=forward)
        [(sealed,)] = sql.execute("SELECT count(*) FROM ledger.calls WHERE state = 'sealed'").fetchall()
    if sealed != len(traffic.rollouts):
        raise RuntimeError(f"{sealed} of {len(traffic.rollouts)} rollouts came back")
    return seconds


def _forward_against_plain(bench: Bench) -> None:
    rollouts, rounds = bench.size((65_536, 5), (16, 1))
    with _own_database(bench, redo=True) as logged, _own_database(bench, redo=False) as saved:
        _generate(logged, rollouts)
        _generate(saved, rollouts)
        saved.checkpoint()

        def crash(traffic: Traffic, *, forward: bool) -> tuple[float, float]:
            traffic.retire()
            return _restore(traffic, forward=forward), _restore(traffic, forward=forward)

        ours, theirs = in_turn(rounds, partial(crash, logged, forward=True), partial(crash, saved, forward=False))
    for index, state in enumerate(("retired", "live")):
        what = f"Going forward with {rollouts:,} {state} rollouts, against a plain restore of as many"
        report_cost(what, [each[index] for each in ours], [each[index] for each in theirs])


def _one_step(traffic: Traffic, rollouts: int) -> dict[str, float]:
    """From one checkpoint to the next, with a crash on the way."""
    _generate(traffic, rollouts)
    seconds = {"Retiring": timed(traffic.retire), "Going forward": _restore(traffic, forward=True)}
    traffic.checkpoint()
    seconds["A plain restore"] = _restore(traffic, forward=False)
    traffic.retire()
    traffic.checkpoint()
    return seconds


def _old_against_young(bench: Bench) -> None:
    rollouts, steps, rounds = bench.size((4096, 64, 7), (8, 2, 1))
    with _own_database(bench, redo=True) as old, _own_database(bench, redo=True) as young:
        for _ in range(steps):
            _generate(old, rollouts)
            old.retire()
        old.checkpoint()
        olds, youngs = in_turn(rounds, partial(_one_step, old, rollouts), partial(_one_step, young, rollouts))
    for name in olds[0]:
        what = f"{name}, for {rollouts:,} rollouts after {steps * rollouts:,} uncollected ones, against a young run"
        report_cost(what, [step[name] for step in olds], [step[name] for step in youngs])


def run(bench: Bench) -> None:
    _forward_against_plain(bench)
    _old_against_young(bench)
