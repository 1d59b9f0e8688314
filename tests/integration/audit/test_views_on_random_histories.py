"""`violations`, `key_history`, `recoveries` and `holders` against naive bookkeeping, over seeded random histories."""

import json
import os
from collections import Counter, defaultdict
from copy import deepcopy
from random import Random
from types import SimpleNamespace

import psycopg
import pytest

from tests.support.command_source import CommandSource
from tests.support.journals import journal_on
from tests.support.operations import select, tuples
from tests.support.oracle import Oracle, keys_of, payloads

SEEDS = range(int(os.environ.get("HISTORY_SEEDS", "8")) * 2)  # the odd ones have a redo log
COMMANDS = 700
REDO = 0  # as a holder, beside None for a call and a checkpoint's number


class History:
    """Notes, from the oracle's deep copies, what the views should work out from positions."""

    def __init__(self, seed):
        self.run, self.oracle = f"run{seed}", Oracle()
        self.commands, self.refusals = [], []
        self.protected, self.changes = {}, defaultdict(list)
        self.work, self.work_in, self.recoveries, self.blame, self.consumed = set(), {}, {}, {}, {}
        self.pieces, self.prepared, self.left_out, self.launch = {}, {}, defaultdict(Counter), None
        source = CommandSource(self.run, self.oracle, Random(seed // 2), redo=seed % 2)
        for _ in range(COMMANDS):
            self.step(source.next())
        self.close_launch()

    def holders(self):
        oracle = self.oracle
        held = {(key, None) for key in keys_of(oracle.rollouts)} | {(key, REDO) for key in keys_of(oracle.redo_log)}
        for number in oracle.numbers("open", "committed"):
            checkpoint = oracle.checkpoints[number]
            states = {state["key"] for state in checkpoint.states.values() if state}
            held |= {(key, number) for key in keys_of(checkpoint.rollouts) | states}
        return held

    def step(self, command):
        oracle = self.oracle
        self.commands.append(command)
        before, count, known, fates = self.holders(), len(oracle.event_types), set(oracle.recorded), dict(oracle.fates)
        calls = {(name, which): (r.shard, c) for name, r in oracle.rollouts.items() for which, c in r.calls.items()}
        awaited = {name: deepcopy(oracle.rollouts[name]) for name in oracle.open.awaited} if oracle.open else {}
        answer = oracle.answer(command)
        at = len(oracle.event_types)
        if at == count:
            return
        after = self.holders()
        self.protected[at] = {key for key, _ in after}
        if isinstance(answer, set):
            self.refusals.append(at)
            return
        self.note_keys(at, command["op"], answer, before, after, set(oracle.recorded) - known)
        for key, fate in oracle.fates.items() - fates.items():
            self.changes[key].append((at, fate, None))
        self.note_work(at, command, answer)
        self.note_left_out(awaited)
        self.note_takeovers(at, command, answer, calls)
        self.note_reuse(at, command, answer, calls)

    def note_keys(self, at, op, answer, before, after, new):
        for key in new:
            self.changes[key].append((at, "recorded", None))
        for key, number in after:
            if number and (key, number) not in before:
                self.changes[key].append((at, "captured", number))
            elif number == REDO and (key, number) not in before:
                self.changes[key].append((at, "entered_redo_log", None))
            elif number is None and op == "restore":
                change = ("came_forward", None) if answer.get("forward") else ("restored", answer["checkpoint"])
                self.changes[key].append((at, *change))
        for key, number in before - after:
            if number:
                self.changes[key].append((at, f"checkpoint_{self.oracle.checkpoints[number].state}", number))
            elif not answer.get("forward"):
                self.changes[key].append((at, "let_go" if number is None else "left_redo_log", None))
        handed = answer["keys"] if op == "consume" else [answer["state"]["key"]] if answer.get("state") else []
        for key in handed:
            self.changes[key].append((at, "handed_out", None))

    def note_work(self, at, command, answer):
        op = command["op"]
        if op in ("begin", "cut", "seal"):
            done = (at, command["rollout"], command["call"], command.get("tokens", 0) - command.get("prefix_tokens", 0))
            self.work.add(done)
            if self.oracle.open and command["rollout"] in self.oracle.open.awaited:
                self.work_in[len(self.oracle.checkpoints)].add(done)
        elif op == "prepare":
            self.work_in[answer["checkpoint"]] = set(self.work)
            self.prepared[answer["checkpoint"]] = at
        elif op == "restore":
            number = answer["checkpoint"]
            kept = self.work if answer.get("forward") else set(self.work_in.get(number, ()))
            since_save = sum(w[3] for w in self.work | kept if w[0] > self.prepared.get(number, 0))
            lost, self.work = self.work - kept, kept
            self.recoveries[at] = Counter(calls_lost=len({w[1:3] for w in lost}), tokens_lost=sum(w[3] for w in lost))
            self.recoveries[at]["tokens_since_save"] = since_save
            if not answer.get("forward"):
                self.recoveries[at] += self.left_out.pop(number, Counter())

    def note_left_out(self, awaited):
        for name, rollout in awaited.items():
            if self.oracle.open and name in self.oracle.open.rollouts and not self.oracle.open.rollouts[name].calls:
                ends = [payloads(call)[-1].end for call in rollout.calls.values() if payloads(call)]
                self.left_out[len(self.oracle.checkpoints)].update(
                    calls_lost=sum(map(bool, ends)), tokens_lost=sum(ends)
                )

    def note_reuse(self, at, command, answer, calls):
        """The oracle keeps a call's object for as long as it is not discarded, so identity tells what was kept."""
        op, name, launch = command["op"], command.get("rollout"), self.launch
        if op in ("cut", "seal"):
            replaced = calls[name, command["call"]][1].chunks if op == "seal" else ()
            own = (at, command["tokens"] - command.get("prefix_tokens", 0))
            self.pieces[command["key"]] = [own, *(piece for chunk in replaced for piece in self.pieces[chunk.key])]
        if op == "restore":
            self.close_launch()
            rollouts = self.oracle.rollouts
            kept = [
                (name, call, [piece for each in payloads(call) for piece in self.pieces[each.key]])
                for name, rollout in rollouts.items()
                for call in rollout.calls.values()
            ]
            saved = self.prepared.get(answer["checkpoint"], 0)
            self.launch = SimpleNamespace(at=at, saved=saved, kept=kept, consumed=[], used=[], advanced=set(), ends={})
            self.launch.ends = {name: (r.complete, list(r.calls.values())) for name, r in rollouts.items()}
        elif launch and op == "end_redo":
            launch.ends |= {n: (False, list(self.oracle.rollouts[n].calls.values())) for n in answer["forgotten"]}
        elif launch and name in launch.ends and op == "withdraw":
            launch.ends[name] = (False, [])
        elif launch and name in launch.ends:
            if op == "consume":
                launch.consumed.append((name, calls[name, command["call"]][1]))
            elif op in ("cut", "seal", "complete", "retire"):
                launch.advanced.add(name)
                launch.used += [id(call) for of, call in launch.consumed if of == name]
            if rollout := self.oracle.rollouts.get(name):
                launch.ends[name] = (rollout.complete, list(rollout.calls.values()))

    def close_launch(self):
        if launch := self.launch:
            reused = [
                (name, *piece)
                for name, call, pieces in launch.kept
                if any(call is still for still in launch.ends[name][1])
                and (id(call) in launch.used or (launch.ends[name][0] and name in launch.advanced))
                for piece in pieces
                if piece[1]
            ]
            counts = self.recoveries[launch.at]
            counts.update(rollouts_reused=len({r[0] for r in reused}), tokens_reused=sum(r[2] for r in reused))
            if since_save := sum(tokens for _, at, tokens in reused if at > launch.saved):
                counts["share_reused"] = round(since_save / counts["tokens_since_save"], 6)

    def note_takeovers(self, at, command, answer, calls):
        op, call = command["op"], (command.get("rollout"), command.get("call"))
        if op == "restore":
            self.blame = {(name, which): at for name, r in self.oracle.rollouts.items() for which in r.calls}
        elif op == "join" and answer["incarnation"] > 1:
            own = {name: c for name, (shard, c) in calls.items() if shard == command["shard"]}
            self.blame.update(dict.fromkeys(own, at))
            self.recoveries[at] = Counter(calls_lost=sum(not payloads(c) for c in own.values()))
        elif op == "consume":
            self.consumed[call] = self.blame.pop(call, None)
            self.count(self.consumed[call], "recovered", 1, answer["tokens"])
        elif op == "begin":
            recovery = self.blame.pop(call, None)
            if call in calls:
                left = calls[call][1]
                if left.held:
                    recovery = self.consumed[call]
                    self.count(recovery, "recovered", -1, -payloads(left)[-1].end)
                self.count(recovery, "restarted", 1, payloads(left)[-1].end)

    def count(self, recovery, outcome, calls, tokens):
        if recovery:
            self.recoveries[recovery].update({f"calls_{outcome}": calls, f"tokens_{outcome}": tokens})


@pytest.fixture(scope="module")
def histories(module_url):
    made = [History(seed) for seed in SEEDS]
    with journal_on(module_url) as journal:
        for history in made:
            journal.apply(history.commands)
    return made


def test_sound_histories_have_no_violation(module_url, histories):
    assert select(module_url, "SELECT * FROM ledger.violations") == []


def test_a_forged_condemn_is_a_violation_exactly_where_its_key_was_protected(module_url, histories):
    """Refused events are overwritten, in a transaction that is rolled back, so that no position shifts."""
    forge = """
        UPDATE ledger_state.events SET op = 'condemn', code = NULL, rollout = NULL, call = NULL, answer = %s
        WHERE run = (SELECT id FROM ledger_state.runs WHERE name = %s) AND position = %s"""
    early = "SELECT key, position FROM ledger.violations WHERE run = %s AND rule ~ '^condemned_(while|in)'"
    random, tried = Random(0), Counter()
    with psycopg.connect(module_url) as connection:
        for history in histories * 3:
            connection.execute("ALTER TABLE ledger_state.events DISABLE TRIGGER append_only")
            forged = defaultdict(list)
            for key in history.oracle.recorded:
                first, last = history.changes[key][0][0], history.changes[key][-1][0]
                condemned = min((at for at, change, _ in history.changes[key] if change == "condemned"), default=1e9)
                if places := [at for at in history.refusals if first < at < min(last + 20, condemned)]:
                    forged[random.choice(places)].append(key)
            rows = [(json.dumps({"condemned": keys}), history.run, at) for at, keys in forged.items()]
            connection.cursor().executemany(forge, rows)
            expected = {(key, at) for at, keys in forged.items() for key in keys if key in history.protected[at]}
            assert set(connection.execute(early, [history.run])) == expected
            tried.update(protected=len(expected), all=sum(map(len, forged.values())))
            connection.rollback()
    assert 100 < tried["protected"] < tried["all"] - 100


def test_key_history_tells_every_change(module_url, histories):
    query = """
        SELECT p.key, h.position, h.change, h.checkpoint
        FROM ledger.protection AS p, ledger.key_history(p.run, p.key) AS h WHERE p.run = %s"""
    seen = set()
    for history in histories:
        expected = [(key, *change) for key, changes in history.changes.items() for change in changes]
        assert Counter(tuples(module_url, query, history.run)) == Counter(expected)
        seen |= {change for _, _, change, _ in expected}
    assert len(seen) == 12


def test_recoveries_count_what_was_taken_over_reused_and_rolled_back(module_url, histories):
    total = Counter()
    for history in histories:
        rows = select(module_url, "SELECT * FROM ledger.recoveries WHERE run = %s", history.run)
        figures = ("calls", "tokens", "rollouts", "share")
        found = {r["position"]: {n: round(v, 6) for n, v in r.items() if n.startswith(figures) and v} for r in rows}
        assert found == {at: dict(+counts) for at, counts in history.recoveries.items()}
        total += sum(history.recoveries.values(), Counter())
    assert len(total) == 10


def test_holders_and_storage_agree_with_the_rule(module_url, histories):
    for history in histories:
        holder = f"CASE holder WHEN 'redo_log' THEN {REDO} ELSE checkpoint END"
        found = tuples(module_url, f"SELECT key, {holder} FROM ledger.holders WHERE run = %s", history.run)
        assert Counter(found) == Counter(history.holders())
    by_storage = "SELECT run, kind, state, sum(keys), sum(bytes) AS bytes FROM ledger.storage GROUP BY 1, 2, 3"
    by_key = "SELECT run, kind, state, count(*), coalesce(sum(bytes), 0) FROM ledger.protection GROUP BY 1, 2, 3"
    assert sorted(tuples(module_url, by_storage)) == sorted(tuples(module_url, by_key))


def test_each_deletion_names_an_event_that_gives_its_ground(module_url, histories):
    allowed = {
        "sealed": {"seal"},
        "restarted": {"begin"},
        "superseded": {"supersede"},
        "forgotten": {"complete"},
        "retired": {"retire"},
        "withdrawn": {"withdraw"},
        "redo_ended": {"end_redo"},
        "abandoned": {"restore"},
        "finished": {"finish"},
        "checkpoint_gone": {"abort", "commit", "release", "restore", "finish"},
        "orphan": {"condemn"},
    }
    found = tuples(module_url, "SELECT DISTINCT ground, ground_event FROM ledger.deletions")
    assert len({ground for ground, _ in found}) >= 9
    assert [(ground, event) for ground, event in found if event not in allowed[ground]] == []
