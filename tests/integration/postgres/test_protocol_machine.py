"""Random batches for two runs at once, one with a redo log, on PostgreSQL and on the oracle.

MACHINE_EXAMPLES=1000 runs it for longer.
"""

import os
from collections import Counter
from copy import deepcopy
from random import Random

import psycopg
import pytest

from prefix_ledger.core import effects, views
from prefix_ledger.core.errors import REFUSALS
from prefix_ledger.core.state import RunState
from prefix_ledger.postgres import log
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.projections import PROJECTIONS, RUN_COLUMNS, TOMBSTONES, run_row
from prefix_ledger.postgres.write import bulk_condemn, bulk_fragment
from prefix_ledger.postgres.write.draft import Draft, Outdated
from prefix_ledger.postgres.write.journal import Journal
from prefix_ledger.postgres.write.transaction import Transaction
from tests.support.command_source import CommandSource
from tests.support.commands import Commands, Flushing
from tests.support.oracle import Oracle, keys_of, payloads_of

EXAMPLES = int(os.environ.get("MACHINE_EXAMPLES", "16"))
STEPS = 40
RIGHTWARDS = ("protected", "collectable", "condemned", "deleted")
FIND_EACH_KEY = "SELECT f.* FROM ledger.protection AS p, ledger.find_keys(%s, p.key) AS f WHERE p.run = %s"
PUBLIC_COLUMNS = {
    "protection": ("key", "kind", "bytes", "state"),
    "rollouts": ("rollout", "shard", "attempt", "complete"),
    "calls": ("rollout", "call", "state", "tokens"),
    "checkpoints": ("checkpoint", "label", "weight_version", "parent", "pinned", "state"),
}


class Run:
    def __init__(self, name, sql, random, redo):
        self.name, self.sql = name, sql
        self.oracle, self.replayed = Oracle(), RunState()
        self.source = CommandSource(name, self.oracle, random, redo)
        self.standing, self.event_types = {}, []

    def select(self, columns, relation):
        run = "%s" if relation.startswith("ledger.") else "(SELECT id FROM ledger_state.runs WHERE name = %s)"
        return f"SELECT {', '.join(columns)} FROM {relation} WHERE run = {run}", [self.name]

    def rows(self, columns, relation):
        return self.sql.execute(*self.select(columns, relation)).fetchall()

    def check(self):
        if self.oracle.launch:
            self.replay_new_events()
            self.replay_equals_the_projections()
            self.views_equal_the_oracle_and_the_replay()
            self.states_only_move_right()

    def replay_new_events(self):
        query, name = self.select(log.EVENT_COLUMNS, "ledger_state.whole_events")
        for row in self.sql.execute(f"{query} AND position > {self.replayed.position} ORDER BY position", name):
            event = log.event_from(self.name, row)
            assert event.position == self.replayed.position + 1
            effects.apply(self.replayed, event)
            self.event_types.append(event.type)
        assert self.event_types == self.oracle.event_types

    def replay_equals_the_projections(self):
        own_row = f"SELECT {', '.join(RUN_COLUMNS)} FROM ledger_state.runs WHERE name = %s"
        assert self.sql.execute(own_row, [self.name]).fetchone() == run_row(self.replayed)
        for projection in PROJECTIONS:
            source = "ledger_state.all_tombstones" if projection is TOMBSTONES else str(projection.table)
            stored = sorted(self.rows(projection.names, source), key=projection.identity)
            assert stored == sorted(projection.rows(self.replayed), key=projection.identity), projection.table

    def views_equal_the_oracle_and_the_replay(self):
        for view, expected in self.oracle.views().items():
            public = PUBLIC_COLUMNS[view]
            columns = (*public, "reason") if view == "protection" else public
            shown = self.rows(columns, f"ledger.{view}")
            assert Counter(row[: len(public)] for row in shown) == Counter(expected), view
            assert set(shown) == {tuple(map(row.get, columns)) for row in views.VIEWS[view](self.replayed)}, view
        found = self.sql.execute(FIND_EACH_KEY, [self.name, self.name]).fetchall()
        assert Counter(found) == Counter(self.rows(["*"], "ledger.protection"))
        came_back = Counter(self.rows(["rollout", "position", "outcome", "batch"], "ledger.redo"))
        assert came_back == Counter(self.oracle.redo_view())
        assert came_back == Counter(tuple(row.values()) for row in views.redo(self.replayed))
        assert self.rows(["redo_rollouts"], "ledger.runs") == [(len(self.oracle.redo_log),)]
        holders = self.rows(["key", "holder"], "ledger.holders")
        assert {key for key, holder in holders if holder == "redo_log"} == keys_of(self.oracle.redo_log)

    def states_only_move_right(self):
        now = {row["key"]: RIGHTWARDS.index(row["state"]) for row in views.protection(self.replayed)}
        assert all(now[key] >= before for key, before in self.standing.items())
        self.standing = now
        for number in self.oracle.numbers("open", "committed"):
            assert all(now[key] == 0 for key in keys_of(self.oracle.checkpoints[number].rollouts))


class Machine:
    def __init__(self, journal, sql, seed, reached):
        self.journal, self.reached, self.random, self.ending = journal, reached, Random(seed), False
        self.runs = [Run(f"run{seed}.{n}", sql, self.random, redo=n == seed % 2) for n in range(2)]

    def play(self):
        kinds = [self.batch, self.batch, self.batch_on_rollouts, self.batch_of_saves_and_crashes, self.flush]
        for step in self.random.choices(kinds, k=STEPS):
            step()
        self.ending = True
        for run in self.runs:
            if run.oracle.launch:
                self.every_retained_checkpoint_restores_whole(run)
                self.nothing_outlives_the_run(run)

    def batch(self):
        size, share = self.random.choice([1, 2, 3, 5, 8, 12, 20, 40, 90]), self.random.choice([0.5, 0.8, 1])

        def commands():
            for _ in range(size):
                run = self.runs[self.random.random() > share]
                yield run, run.source.next()

        self.send(commands(), spoil=0.02)

    def batch_on_rollouts(self):
        size = self.random.choice([3, 9, 16])
        run, kinds = self.runs[0], ["work", "admit", "supersede", "complete", "retire", "withdraw"]
        self.send((run, run.source.next(kinds)) for _ in range(size))

    def flush(self):
        run = self.random.choice(self.runs)
        self.send((run, command) for command in run.source.flush())

    def batch_of_saves_and_crashes(self):
        size = self.random.choice([4, 12, 25])
        run, kinds = self.random.choice(self.runs), ["checkpoint", "restore", "restore", "retire", "end_redo"]
        self.send((run, run.source.next(kinds)) for _ in range(size))

    def send(self, commands, spoil=0.0):
        batch, expected = [], []
        for run, command in commands:
            if self.random.random() < spoil:
                batch.append({**command, self.random.choice(["surprise", "launch", "id", "run"]): -1})
                expected.append({"invalid"})
            batch.append(command)
            expected.append(self.ask_oracle(run.oracle, command))
        for command, right, answer in zip(batch, expected, self.journal.apply(batch), strict=True):
            if isinstance(right, set):
                assert answer.get("code") in right, command
                self.reached[answer["code"]] += 1
                assert "mismatch" not in answer["code"] or {"expected", "actual"} <= answer["details"].keys()
            else:
                unordered = {name: sorted(answer[name]) for name in ("condemned", "kept") if name in answer}
                assert answer["ok"], (command, answer)
                assert {name: (answer | unordered)[name] for name in right} == right, command
        for run in self.runs:
            run.check()

    def ask_oracle(self, oracle, command):
        live, head, events = keys_of(oracle.rollouts), oracle.head, len(oracle.event_types)
        waiting, came_back = oracle.open and set(oracle.open.awaited), set(oracle.came_back)
        redo_log, before = set(oracle.redo_log), dict(oracle.rollouts)
        answer = deepcopy(oracle.answer(deepcopy(command)))
        if isinstance(answer, dict) and not self.ending:
            self.reached[command["op"] if len(oracle.event_types) > events else "retried"] += 1
            if command["op"] == "restore":
                self.reached["rollback"] += 0 < (oracle.head or 0) < (head or 0)
                self.reached["revived keys"] += len(keys_of(oracle.rollouts) - live)
            if answer.get("forward"):
                self.reached["came back"] += len(redo_log)
                self.reached["came back twice"] += len(redo_log & came_back)
            if command["op"] == "commit":
                self.reached["trimmed"] += len(redo_log - oracle.redo_log.keys())
            for name in waiting - oracle.open.awaited if waiting and oracle.open else ():
                emptied = payloads_of(before[name]) and not oracle.open.rollouts[name].calls
                self.reached["too new to capture"] += bool(emptied)
            self.reached["released by keep"] += len(answer.get("released", ()))
            self.reached["left by the redo"] += len(answer.get("forgotten", ()))
            self.reached["kept"] += len(answer.get("kept", ()))
            self.reached["moves"] += len(command.get("moves", ()))
        return answer

    def every_retained_checkpoint_restores_whole(self, run):
        for number in run.oracle.numbers("committed"):
            self.send([(run, Commands(run.name).restore(checkpoint=number))])
            saved = keys_of(run.oracle.checkpoints[number].rollouts)
            reasons = run.rows(["key", "reason"], "ledger.protection")
            assert {key for key, reason in reasons if reason in ("prefix", "terminal_row")} == saved
            c = Commands(run.name, run.oracle.launch)
            left = [(name, r.attempt, call) for name, r in run.oracle.rollouts.items() for call in r.calls]
            self.send((run, c.consume(name, attempt=at, call=call, weight_version=2**53)) for name, at, call in left)

    def nothing_outlives_the_run(self, run):
        c = Commands(run.name, run.oracle.launch)
        releases = [each for n in run.oracle.numbers("committed") for each in (c.pin(n, False), c.release(n))]
        self.send((run, command) for command in [c.finish(), *releases])
        assert ("protected",) not in run.rows(["state"], "ledger.protection")


class Racing:
    """Has a rival commit the first part of each batch after the rest has been read for, or decided.

    The rest was made up for the state that the first part leaves, so a draft that is wrongly let through shows.
    """

    def __init__(self, journal, rival, monkeypatch, reached):
        self.journal, self.rival, self.reached, self.random = journal, rival, reached, Random(0)
        self.ahead, self.answers = [], []
        self.interrupt(monkeypatch, Draft, "run", chance=0.1)
        self.interrupt(monkeypatch, Draft, "commit", chance=1)
        self.interrupt(monkeypatch, Transaction, "lock", chance=1)

    def interrupt(self, monkeypatch, owner, name, chance):
        real = getattr(owner, name)

        def interrupted(*arguments):
            races = bool(self.ahead) and self.random.random() < chance and not self.let_the_rival_go()
            try:
                result = real(*arguments)
            except Outdated:
                self.reached["outdated"] += 1
                raise
            self.reached["appended after a rival"] += races and name == "commit"
            return result

        monkeypatch.setattr(owner, name, interrupted)

    def let_the_rival_go(self):
        ahead, self.ahead = self.ahead, []
        self.answers += self.rival.apply(ahead)

    def apply(self, commands):
        answers = []
        while len(answers) < len(commands):
            split = len(answers) + self.random.choice([0, 1, 1, 2, 5])
            self.ahead, self.answers = commands[len(answers) : split], answers
            own = self.journal.apply(commands[split : split + self.random.choice([1, 1, 3, 10, 100])])
            self.let_the_rival_go()
            answers += own
        return answers


def take_large_batches_paths(monkeypatch, reached):
    thresholds = {
        "write.bulk_condemn.MANY_KEYS": 1,
        "write.bulk_fragment.MANY_CALLS": 1,
    }
    for name, value in thresholds.items():
        monkeypatch.setattr(f"prefix_ledger.postgres.{name}", value)

    def count(owner, name, case):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: reached.update([case]) or real(*arguments))

    count(bulk_condemn, "move_condemned", "keys moved by the server")
    count(bulk_fragment, "capture_the_rest", "rollouts captured by the server")


@pytest.mark.slow
@pytest.mark.timeout(max(600, EXAMPLES * 20))
@pytest.mark.parametrize("as_if_large", [False, True], ids=["small batches", "the paths of large ones"])
@pytest.mark.parametrize("raced", [False, True], ids=["alone", "with a rival"])
def test_postgres_agrees_with_the_oracle_and_with_replay(url, monkeypatch, as_if_large, raced):
    reached = Counter()
    if as_if_large:
        take_large_batches_paths(monkeypatch, reached)
    with Database(url) as database, Journal(database) as journal, psycopg.connect(url, autocommit=True) as sql:
        sql.execute("SET jit = off")
        writer = Flushing(journal)
        if raced:
            writer = Racing(writer, Flushing(Journal(database)), monkeypatch, reached)
        for seed in range(EXAMPLES):
            Machine(writer, sql, seed, reached).play()
        for table in ("flushes", "chunk_tombstones"):
            [(reached[table],)] = sql.execute(f"SELECT count(*) FROM ledger_state.{table}")
    print(dict(reached))
    hard_cases = ["commit", "rollback", "revived keys", "released by keep", "moves", "condemn", "kept", "retried"]
    hard_cases += ["came back", "came back twice", "trimmed", "too new to capture", "flushes", "chunk_tombstones"]
    hard_cases += ["withdraw", "left by the redo"]
    hard_cases += ["keys moved by the server", "rollouts captured by the server"] * as_if_large
    hard_cases += ["outdated", "appended after a rival"] * raced
    assert {case: reached[case] for case in hard_cases if reached[case] < 5} == {}
    # A few rare codes may not come up. Each has a test of its own as well.
    assert len(set(REFUSALS) - reached.keys()) <= 4, set(REFUSALS) - reached.keys()
