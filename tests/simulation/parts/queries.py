"""The client's and the collector's queries over the log in memory. test_queries.py holds them equal to the SQL."""

import functools
import json
import math
from bisect import bisect_right
from collections import namedtuple
from operator import attrgetter

from prefix_ledger.core.key_sets import has_key, keys_in
from prefix_ledger.core.rules.decisions import unknown_run
from prefix_ledger.postgres.log import data_of
from prefix_ledger.postgres.queries.collector import NO_HORIZON, Candidates, RunStatus, Undeleted
from prefix_ledger.postgres.queries.runs import RunRecord
from tests.simulation.parts.transport import RUN

ShardStanding = namedtuple("ShardStanding", "launch finished incarnation checkpoint weight_version last")
Live = namedtuple("Live", "rollout shard attempt admitted")
Details = namedtuple("Details", "rollout shard attempt admitted meta completion")
CallRow = namedtuple("CallRow", "rollout call sealed")
TerminalRow = namedtuple("TerminalRow", "rollout call key tokens digest ending admission prompt_tokens weight_version")
Retirement = namedtuple("Retirement", "rollout position launch outcome batch")
NewerCall = namedtuple("NewerCall", "rollout attempt call")
CheckpointRow = namedtuple("CheckpointRow", "checkpoint label weight_version meta state")
FragmentRow = namedtuple("FragmentRow", "shard position state_key state_digest report")


def find_run(database, name):
    def read():
        log, state = database.log, database.log.state
        facts = attrgetter("launch", "finished", "keep", "store", "head", "open", "position")(state)
        if state.launch and name == RUN:
            return RunRecord(
                1, RUN, "uid", "live", *facts, log.store_marked, bool(state.keys), state.redo, bool(state.forwarded_at)
            )
        return None

    return database.ask(read)


def get_run(database, name):
    if record := find_run(database, name):
        return record
    raise unknown_run(name)


def all_runs(database, resting=None):
    return [record] if (record := find_run(database, RUN)) else []


def event_stamps(database, run, positions):
    def read():
        times = database.log.times
        return {at: round(times[at - 1] * 1e6) for at in (*positions, len(times)) if 0 < at <= len(times)}

    return database.ask(read)


def note_store_marked(database, run):
    if not run.store_marked:
        database.ask(lambda: setattr(database.log, "store_marked", True))


def _round_trip(method):
    @functools.wraps(method)
    def ask(self, *args, **named):
        return self._database.ask(lambda: method(self, *args, **named))

    return ask


def _row(kind, source):
    return kind(*attrgetter(*kind._fields)(source))


class _Queries:
    def __init__(self, database, run):
        self._database, self._log, self._state = database, database.log, database.log.state


class JobQueries(_Queries):
    def _rollouts(self, names=None):
        chosen = (each for name, each in self._state.rollouts.items() if names is None or name in names)
        return sorted(chosen, key=attrgetter("admitted"))

    def _details(self, names):
        def completion(position):
            return json.loads(data_of(self._log.event(position).command))

        return [
            Details(
                *_row(Live, each),
                self._log.event(each.admitted).command.get("meta"),
                each.completed and completion(each.completed),
            )
            for each in self._rollouts(names)
        ]

    def _last_keys(self, names):
        calls = (call for rollout in self._rollouts(names) for call in rollout.calls.values())
        return sorted((call.keys[-1] for call in calls if call.keys), key=attrgetter("recorded"))

    def _checkpoints(self, wanted):
        return [_row(CheckpointRow, each) for each in self._state.checkpoints.values() if wanted(each)]

    @_round_trip
    def meta(self):
        return self._log.event(1).command.get("meta")

    def _live_calls(self):
        return [call for rollout in self._rollouts() for _, call in sorted(rollout.calls.items()) if call.keys]

    @_round_trip
    def launch_metas(self, first):
        opened = (event for event in self._log.events if event.type in ("start", "restore"))
        return [event.command.get("meta") for event in opened if event.launch >= first]

    @_round_trip
    def has_work(self):
        return bool(self._state.rollouts or self._state.redo_log())

    @_round_trip
    def kept(self):
        calls = [call for call in self._live_calls() if call.tokens]
        return len({call.rollout for call in calls}), sum(call.tokens for call in calls)

    @_round_trip
    def seconds_to_generate(self):
        return 0.0

    @_round_trip
    def came_back(self, names):
        return {each.rollout for each in self._rollouts(names) if each.redo_position}

    @_round_trip
    def undone_retirements(self):
        came_back = [each for each in self._rollouts() if each.redo_position]
        positions = [at for each in came_back for at in self._state.retired[each.rollout] if at >= each.redo_position]
        return [
            Retirement(
                event.command["rollout"], event.position, event.launch, *map(event.command.get, ("outcome", "batch"))
            )
            for event in map(self._log.event, sorted(positions))
        ]

    @_round_trip
    def newer_calls_that_came_forward(self, version):
        rollouts = self._state.rollouts
        return [
            NewerCall(call.rollout, rollouts[call.rollout].attempt, call.call)
            for call in sorted(self._live_calls(), key=lambda call: -(rollouts[call.rollout].redo_position or math.inf))
            if any(key.weight_version > version and self._state.came_forward(key) for key in call.keys)
        ]

    @_round_trip
    def newest_version_used(self, names):
        state = self._state
        since = self._log.events[state.forwarded_at :] if state.forwarded_at else ()
        return max(
            state.checkpoints[state.head].weight_version if state.head else 0,
            0,
            *(key.weight_version for key in self._last_keys(names)),
            *(event.command["weight_version"] for event in since if event.type in ("consume", "cut", "seal")),
        )

    @_round_trip
    def shards(self):
        return sorted(name for name, shard in self._state.shards.items() if shard.active)

    @_round_trip
    def count_shards(self):
        return len(self._state.active_shards())

    @_round_trip
    def shard_status(self, shard):
        state, due = self._state, (None, None, None)
        if (opened := state.checkpoints.get(state.open)) and shard in opened.missing_shards():
            due = state.open, opened.weight_version, self._log.event(opened.prepared).command.get("last")
        incarnation = state.shards[shard].incarnation if shard in state.shards else None
        return ShardStanding(state.launch, state.finished, incarnation, *due)

    @_round_trip
    def note_contact(self, shard):
        pass

    @_round_trip
    def live(self, *, complete=None, shard=None):
        return [
            _row(Live, each)
            for each in self._rollouts()
            if shard in (None, each.shard) and complete in (None, each.completed is not None)
        ]

    @_round_trip
    def launch(self):
        return self._state.launch

    @_round_trip
    def retired(self, names):
        return set(filter(self._state.is_retired, names))

    @_round_trip
    def admitted(self, names, *, in_an_earlier_launch):
        opened = self._state.lineage[-1]
        return {each.rollout for each in self._rollouts(names) if not in_an_earlier_launch or each.admitted < opened}

    @_round_trip
    def rollouts_and_calls(self, names):
        calls = [CallRow(key.rollout, key.call, key.kind == "terminal") for key in self._last_keys(names)]
        return [self._details(names), calls]

    @_round_trip
    def rollouts_and_terminal_rows(self, names):
        rows = [_row(TerminalRow, key) for key in self._last_keys(names) if key.kind == "terminal"]
        return [self._details(names), rows]

    @_round_trip
    def checkpoints(self, numbers):
        return self._checkpoints(lambda each: each.checkpoint in numbers)

    @_round_trip
    def retained_checkpoints(self):
        return self._checkpoints(attrgetter("retained"))

    @_round_trip
    def fragments(self, checkpoint):
        return [
            FragmentRow(
                shard,
                each.position,
                each.state_key,
                each.state_digest,
                each.position and self._log.event(each.position).answer["report"],
            )
            for shard, each in sorted(self._state.checkpoints[checkpoint].fragments.items())
        ]

    @_round_trip
    def former_homes(self, checkpoint, shard):
        captures = (self._state.captures.get(name, {}) for name in self._state.homes.get(shard, ()))
        return {each[checkpoint].shard for each in captures if checkpoint in each}


def _pack_of(key):
    """No plain key in the simulation has a `#`."""
    return key.rpartition("#")[0] or None


class CollectionQueries(_Queries):
    def _collectable(self):
        return [key for key in self._state.keys.values() if not self._state.is_protected(key)]

    def _redo_from(self, horizon):
        committed = False
        for event in map(self._log.event, range(horizon, 0, -1)):
            committed |= event.type == "commit"
            if event.type in ("start", "restore", "finish") or (committed and event.type == "prepare"):
                return event.position
        return 0

    def _is_old(self, key, horizon):
        lately = (each for each in self._state.checkpoints.values() if (each.ended or 0) > horizon)
        is_past = horizon < self._state.position  # else the rule itself has said whether the redo log holds the key
        if is_past and self._state.redo and key.ground == "retired" and key.died > self._redo_from(horizon):
            return False
        return key.died <= horizon and not any(
            each.prepared <= key.died and (each.committed or each.ended) >= key.recorded for each in lately
        )

    def _only_ground(self, key):
        rollout = self._state.rollouts.get(key.rollout)
        if key.ground == "sealed" and rollout and (call := rollout.calls.get(key.call)) and call.keys:
            row = call.keys[-1]
            return row.key if (row.recorded, row.attempt) == (key.died, rollout.attempt) else None
        return None

    @_round_trip
    def horizon(self, min_age):
        return bisect_right(self._log.times, self._database.now() - min_age) if min_age else NO_HORIZON

    @_round_trip
    def run_status(self, horizon):
        state, events = self._state, self._log.events
        accepted = (events[at] for at in reversed(range(min(horizon, len(events)))) if events[at].answer["ok"])
        then = next((event.launch for event in accepted), 0)
        if then != state.launch:
            return RunStatus(True, bool(state.holds), then, False, {})
        finished = state.finished and all(event.type != "finish" for event in events[horizon:])
        rejoined = (each for each in state.shards.values() if each.incarnation > 1 and each.joined <= horizon)
        return RunStatus(True, bool(state.holds), then, finished, {each.shard: each.incarnation for each in rejoined})

    @_round_trip
    def collectable(self, horizon, after, limit):
        old = {(key.rollout or "", key.recorded): key for key in self._collectable() if self._is_old(key, horizon)}
        places = sorted(place for place in old if place > after)[:limit]
        keys = [old[place] for place in places]
        terminals = {key.key: row for key in keys if (row := self._only_ground(key))}
        return Candidates({key.key: key.bytes for key in keys}, terminals, max(places, default=after))

    @_round_trip
    def count_collectable(self):
        return len(self._collectable())

    @_round_trip
    def count_young(self, horizon):
        return sum(not self._is_old(key, horizon) for key in self._collectable())

    @_round_trip
    def undeleted(self, after, limit):
        state, in_use = self._state, set(map(_pack_of, self._state.keys)) - {None}
        page = sorted(each for each in state.undeleted.items() if each[0] > after)[:limit]
        sizes = {stem: state.tombstones[stem].bytes for stem, _ in page if stem in state.tombstones}
        return [Undeleted(stem, bitmap, sizes.get(stem), _pack_of(stem) in in_use) for stem, bitmap in page]

    @_round_trip
    def count_condemned(self):
        return len(keys_in(self._state.undeleted))

    @_round_trip
    def uncondemned_members(self, packs):
        return {pack: sum(key.startswith(f"{pack}#") for key in self._state.keys) for pack in sorted(packs)}

    @_round_trip
    def condemned_members(self, packs):
        found, tombstones = {pack: {} for pack in packs}, self._state.tombstones
        for key in sorted(key for key in tombstones if key.partition("#")[0] in found):
            found[_pack_of(key)][key] = not has_key(self._state.undeleted, key)
        return found

    @_round_trip
    def untracked_packs(self, packs):
        expected = [*self._state.keys, *keys_in(self._state.undeleted)]
        return sorted(set(packs).difference(key.partition("#")[0] for key in expected))

    @_round_trip
    def untracked_keys(self, keys):
        state = self._state
        unrecorded = {key: state.tombstones.get(key) for key in sorted(keys) if key not in state.keys}
        return {key: gone is not None for key, gone in unrecorded.items() if not has_key(state.undeleted, key)}

    @_round_trip
    def note_pass(self, error, terminal_missing):
        pass
