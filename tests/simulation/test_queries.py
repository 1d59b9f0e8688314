"""The simulator's queries give what the SQL gives, all along a history that the simulator makes."""

from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

import pytest

from prefix_ledger.core.fields import MAX_NUMBER
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.queries import client, collector, redo, runs
from prefix_ledger.postgres.write.journal import Journal
from tests.simulation.parts import queries
from tests.simulation.parts.redo_queries import RedoQueries
from tests.simulation.parts.transport import RUN, Log
from tests.simulation.world import KINDS_OF_JOB, simulate
from tests.support.commands import signed

_MOMENTS = 20
_IN_ANY_ORDER = {"contents", "later_calls", "complete_rollouts", "emptied"}
_UNVERSIONED = "later_calls, of calls without a version"
_GIVE_NOTHING = {"heard_within", "note_contact", "note_pass", "seconds_to_generate"}


class _Flawless:
    def __init__(self):
        self.log = Log()

    def now(self):
        return 1.0

    def ask(self, action):
        return action()


def _calls(state):
    return [call for rollout in state.rollouts.values() for call in rollout.calls.values()]


def _job_questions(state):
    names = [*state.rollouts, *state.retired, "unknown"]
    yield from ((name, {}) for name in ("meta", "shards", "count_shards", "launch", "retained_checkpoints", "live"))
    yield from ((name, {}) for name in ("has_work", "kept"))
    yield from ((name, {"names": names}) for name in ("retired", "rollouts_and_calls", "rollouts_and_terminal_rows"))
    yield "launches", {"metas_from": 2}
    for call in _calls(state)[:3]:
        yield "first_asked", {"rollout": call.rollout, "call": call.call, "admission": call.admission}
    yield "checkpoints", {"numbers": list(state.checkpoints)[::2]}
    for flag in (True, False):
        yield "live", {"complete": flag}
        yield "admitted", {"names": names, "in_an_earlier_launch": flag}
    for shard in (*state.shards, "unknown"):
        yield "shard_status", {"shard": shard}
        yield "live", {"complete": False, "shard": shard}
        if state.head:
            yield "former_homes", {"checkpoint": state.head, "shard": shard}
    yield from (("fragments", {"checkpoint": number}) for number in (state.head, state.open) if number)


def _redo_questions(state):
    names = [*state.rollouts, *state.retired, "unknown"]
    yield from ((name, {}) for name in ("undone_retirements", "complete_rollouts", "count_unsaved"))
    yield from ((name, {"names": names}) for name in ("contents", "waiting", "order_before_restarts"))
    yield from (("emptied", {"but": but}) for but in ([], names[::2]))
    recorded = sorted(key.recorded for call in _calls(state) for key in call.keys)
    retired = sorted(filter(None, (each.redo_position for each in state.rollouts.values())))
    for position in (0, *recorded[len(recorded) // 2 :][:1], *retired[:1], *retired[-1:], MAX_NUMBER):
        yield "newest_version_before", {"position": position}
        for version in (0, max(state.newest_weights - 1, 0), MAX_NUMBER):
            yield "later_calls", {"version": version, "position": position}
        yield "later_calls", {"version": 0, "position": position, "names": names[::2]}
        for call in _calls(state)[:4]:
            yield "was_begun_before", {"rollout": call.rollout, "call": call.call, "position": position}
    for call in _calls(state):
        others = [name for name in state.rollouts[call.rollout].calls if name != call.call]
        yield "any_restarted_since", {"rollout": call.rollout, "call": call.call, "others": others}
    yield from (("preparation", {"checkpoint": number}) for number in list(state.checkpoints)[-2:])
    yield from (("other_saves", {"checkpoint": number}) for number in state.checkpoints)
    for version in {each.weight_version for each in state.checkpoints.values()}:
        yield "aborted_save", {"version": version}
        yield "has_heard_of", {"version": version}


def _collector_questions(state):
    keys = sorted([*state.keys, *state.tombstones, "strays/unknown"])
    packs = {key.partition("#")[0] for key in keys if "#" in key} | {"c-1-1-0000000000000000-w0"}
    yield from ((name, {}) for name in ("count_collectable", "count_condemned"))
    yield from ((name, {"packs": packs}) for name in ("uncondemned_members", "condemned_members", "untracked_packs"))
    yield "untracked_keys", {"keys": keys}
    yield from (("horizon", {"min_age": age}) for age in (0, 1e-6, 1e6))
    for horizon in (0, state.position * 3 // 4, max(state.position - 5, 0), collector.NO_HORIZON):
        yield from ((name, {"horizon": horizon}) for name in ("run_status", "count_young"))
        yield "collectable", {"horizon": horizon, "after": collector.START, "limit": 1000}
        everything = {"horizon": collector.NO_HORIZON, "after": collector.START, "limit": 1000}
        yield "collectable", {**everything, "kept_after": horizon}
    middle = (min(state.retired, default=""), state.position // 2)
    yield "collectable", {"horizon": collector.NO_HORIZON, "after": middle, "limit": 3}
    yield "undeleted", {"after": "", "limit": 1000}
    yield "undeleted", {"after": keys[len(keys) // 2], "limit": 3}


def _plain(found):
    """With the names of a row's columns, since the product reads them by name."""
    if hasattr(found, "_asdict"):
        return found._asdict()
    return list(map(_plain, found)) if isinstance(found, list) else found


def _compare(database, memory, answers):
    record, state = runs.get_run(database, RUN), memory.log.state
    assert queries.all_runs(memory) == [replace(record, id=1, uid="uid")]
    positions = [1, state.position // 2, state.position + 1]
    assert queries.event_stamps(memory, RUN, positions).keys() == runs.event_stamps(database, RUN, positions).keys()
    for real, simulated, questions in (
        (client.JobQueries, queries.JobQueries, _job_questions),
        (collector.CollectionQueries, queries.CollectionQueries, _collector_questions),
    ):
        for name, found in _equal_answers(real(database, record.id), simulated(memory, 1), questions, state):
            answers[simulated, name].append(found)


def _equal_answers(real, simulated, questions, state):
    for name, given in questions(state):
        expected, found = (_plain(getattr(each, name)(**given)) for each in (real, simulated))
        if name in _IN_ANY_ORDER:
            expected, found = (sorted(rows, key=lambda row: list(row.values())) for rows in (expected, found))
        assert found == expected, f"{name}({given}) at position {state.position}"
        yield name, found


def _names(kind):
    return {name for name in vars(kind) if not name.startswith("_")} - _GIVE_NOTHING


def _eventful_history():
    for outcome in map(simulate, range(93, 1200, KINDS_OF_JOB)):
        assert not outcome.violation, outcome.failure()
        if outcome.seen.keys() >= {"commit in mid-redo", "reshard", "hold"}:
            return outcome.events
    raise LookupError("no seed has all of these")


@pytest.mark.slow
def test_the_queries_in_memory_equal_the_sql(url):
    events, memory, answers = _eventful_history(), _Flawless(), defaultdict(list)
    restores = [event.position for event in events if event.answer.get("forward")]
    moments = sorted({*range(0, len(events), len(events) // _MOMENTS), *restores[:6], len(events)})
    with Database(url) as database, Journal(database) as journal:
        for first, last in pairwise(moments):
            commands = [event.command for event in events[first:last]]
            assert journal.apply(commands) == [memory.log.append(command, 0.0) for command in commands]
            _compare(database, memory, answers)
            runs.note_store_marked(database, runs.get_run(database, RUN))
            queries.note_store_marked(memory, queries.get_run(memory, RUN))
    for kind in (queries.JobQueries, queries.CollectionQueries):
        assert [name for name in sorted(_names(kind)) if not any(answers[kind, name])] == []


def _found(memory):
    """Which queries of the redo find anything now."""
    simulated = RedoQueries(memory, 1)
    return {
        _UNVERSIONED if given.get("version") == MAX_NUMBER else name
        for name, given in _redo_questions(memory.log.state)
        if getattr(simulated, name)(**given)
    }


def _replayed(commands):
    """Stops wherever a job would ask about its redo, and gives the commands since the last stop."""
    memory, first = _Flawless(), 0
    for last, command in enumerate(commands, 1):
        memory.log.append(command, 0.0)
        if command["op"] in ("restore", "end_redo", "abort"):
            yield memory, commands[first:last]
            first = last


def _in_run(name, command):
    renamed = {**command, "run": name}
    return signed(renamed) if command["op"] == "fragment" else renamed


@pytest.mark.slow
def test_the_queries_of_a_redo_equal_the_sql(url):
    """Some find anything only in a rare history, so it goes on through those that have something new."""
    empty = _names(RedoQueries) | {_UNVERSIONED}
    with Database(url) as database, Journal(database) as journal:
        for seed in range(1, 400, 2):
            run = f"seed-{seed}"
            commands = [_in_run(run, event.command) for event in simulate(seed).events]
            if found := empty & set().union(*(_found(memory) for memory, _ in _replayed(commands))):
                for memory, batch in _replayed(commands):
                    journal.apply(batch)
                    real = redo.RedoQueries(database, runs.get_run(database, run).id)
                    assert list(_equal_answers(real, RedoQueries(memory, 1), _redo_questions, memory.log.state))
            if not (empty := empty - found):
                break
    assert empty == set(), "these never found anything"
