"""The simulator's queries give what the SQL gives, all along a history that the simulator makes."""

from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.queries import client, collector, runs
from prefix_ledger.postgres.write.journal import Journal
from tests.simulation.parts import queries
from tests.simulation.parts.transport import RUN, Log
from tests.simulation.world import simulate

_MOMENTS = 20
_GIVE_NOTHING = {"note_contact", "note_pass", "seconds_to_generate"}


class _Flawless:
    def __init__(self):
        self.log = Log()

    def now(self):
        return 1.0

    def ask(self, action):
        return action()


def _job_questions(state):
    names = [*state.rollouts, *state.retired, "unknown"]
    yield from ((name, {}) for name in ("meta", "shards", "count_shards", "launch", "retained_checkpoints", "live"))
    yield from ((name, {}) for name in ("has_work", "kept", "undone_retirements"))
    yield from ((name, {"names": names[::3]}) for name in ("came_back", "newest_version_used"))
    yield "newer_calls_that_came_forward", {"version": max(state.newest_weights - 1, 0)}
    yield from ((name, {"names": names}) for name in ("retired", "rollouts_and_calls", "rollouts_and_terminal_rows"))
    yield "launch_metas", {"first": 2}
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
        for name, given in questions(state):
            expected = _plain(getattr(real(database, record.id), name)(**given))
            found = _plain(getattr(simulated(memory, 1), name)(**given))
            assert found == expected, f"{name}({given}) at position {state.position}"
            answers[simulated, name].append(found)


def _eventful_history():
    for outcome in map(simulate, range(53, 1500, 2)):  # about one history in a hundred has them all
        assert not outcome.violation, outcome.failure()
        if outcome.seen.keys() >= {"commit in mid-redo", "reshard", "end of a redo", "hold"}:
            return outcome.events
    raise LookupError("no seed has all of these")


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
        names = {name for name in vars(kind) if not name.startswith("_")} - _GIVE_NOTHING
        assert [name for name in sorted(names) if not any(answers[kind, name])] == []
