"""The client's and the collector's queries over the log in memory. test_queries.py holds them equal to the SQL."""

import functools
import json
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
TerminalRow = namedtuple(
    "TerminalRow", "rollout call key tokens digest ending admission prompt_tokens weight_version recorded"
)
Launch = namedtuple("Launch", "launch position checkpoint meta")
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


def round_trip(method):
    @functools.wraps(method)
    def ask(self, *args, **named):
        return self._database.ask(lambda: method(self, *args, **named))

    return ask


def _row(kind, source):
    return kind(*attrgetter(*kind._fields)(source))


class Queries:
    def __init__(self, database, run):
        self._database, self._log, self._state = database, database.log, database.log.state

    def _rollouts(self, names=None):
        chosen = (each for name, each in self._state.rollouts.items() if names is None or name in names)
        return sorted(chosen, key=attrgetter("admitted"))


class JobQueries(Queries):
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

    @round_trip
    def meta(self):
        return self._log.event(1).command.get("meta")

    def _live_calls(self):
        return [call for rollout in self._rollouts() for _, call in sorted(rollout.calls.items()) if call.keys]

    @round_trip
    def launches(self, metas_from=1):
        return [
            Launch(
                event.launch,
                event.position,
                event.answer.get("checkpoint"),
                event.command.get("meta") if event.launch >= metas_from else None,
            )
            for event in self._log.events
            if event.type in ("start", "restore")
        ]

    @round_trip
    def has_work(self):
        return bool(self._state.rollouts or self._state.redo_log())

    @round_trip
    def kept(self):
        calls = [call for call in self._live_calls() if call.tokens]
        return len({call.rollout for call in calls}), sum(call.tokens for call in calls)

    @round_trip
    def seconds_to_generate(self):
        return 0.0

    @round_trip
    def shards(self):
        return sorted(name for name, shard in self._state.shards.items() if shard.active)

    @round_trip
    def count_shards(self):
        return len(self._state.active_shards())

    @round_trip
    def shard_status(self, shard):
        state, due = self._state, (None, None, None)
        if (opened := state.checkpoints.get(state.open)) and shard in opened.missing_shards():
            due = state.open, opened.weight_version, self._log.event(opened.prepared).command.get("last")
        incarnation = state.shards[shard].incarnation if shard in state.shards else None
        return ShardStanding(state.launch, state.finished, incarnation, *due)

    @round_trip
    def note_contact(self, shard):
        pass

    @round_trip
    def heard_within(self, seconds):
        """No contact is noted here, so every shard passes for one that is in touch."""
        return set(self._state.shards)

    @round_trip
    def live(self, *, complete=None, shard=None):
        return [
            _row(Live, each)
            for each in self._rollouts()
            if shard in (None, each.shard) and complete in (None, each.completed is not None)
        ]

    @round_trip
    def launch(self):
        return self._state.launch

    @round_trip
    def retired(self, names):
        return set(filter(self._state.is_retired, names))

    @round_trip
    def admitted(self, names, *, in_an_earlier_launch):
        opened = self._state.lineage[-1]
        return {each.rollout for each in self._rollouts(names) if not in_an_earlier_launch or each.admitted < opened}

    @round_trip
    def rollouts_and_calls(self, names):
        calls = [CallRow(key.rollout, key.call, key.kind == "terminal") for key in self._last_keys(names)]
        return [self._details(names), calls]

    @round_trip
    def rollouts_and_terminal_rows(self, names):
        rows = [_row(TerminalRow, key) for key in self._last_keys(names) if key.kind == "terminal"]
        return [self._details(names), rows]

    @round_trip
    def first_asked(self, rollout, call, admission):
        begins = (each.command for each in self._log.events if each.type == "begin")
        wanted = rollout, call, admission
        found = (each for each in begins if (each["rollout"], each["call"], each["admission"]) == wanted)
        return next((json.loads(data_of(each)) for each in found), None)

    @round_trip
    def checkpoints(self, numbers):
        return self._checkpoints(lambda each: each.checkpoint in numbers)

    @round_trip
    def retained_checkpoints(self):
        return self._checkpoints(attrgetter("retained"))

    @round_trip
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

    @round_trip
    def former_homes(self, checkpoint, shard):
        captures = (self._state.captures.get(name, {}) for name in self._state.homes.get(shard, ()))
        return {each[checkpoint].shard for each in captures if checkpoint in each}


def _pack_of(key):
    """No plain key in the simulation has a `#`."""
    return key.rpartition("#")[0] or None


class CollectionQueries(Queries):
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

    @round_trip
    def horizon(self, min_age):
        return bisect_right(self._log.times, self._database.now() - min_age) if min_age else NO_HORIZON

    @round_trip
    def run_status(self, horizon):
        state, events = self._state, self._log.events
        accepted = (events[at] for at in reversed(range(min(horizon, len(events)))) if events[at].answer["ok"])
        then = next((event.launch for event in accepted), 0)
        if then != state.launch:
            return RunStatus(True, bool(state.holds), then, False, {})
        finished = state.finished and all(event.type != "finish" for event in events[horizon:])
        rejoined = (each for each in state.shards.values() if each.incarnation > 1 and each.joined <= horizon)
        return RunStatus(True, bool(state.holds), then, finished, {each.shard: each.incarnation for each in rejoined})

    @round_trip
    def collectable(self, horizon, after, limit, kept_after=NO_HORIZON):
        unkept = (key for key in self._collectable() if key.ground != "retired" or key.died <= kept_after)
        old = {(key.rollout or "", key.recorded): key for key in unkept if self._is_old(key, horizon)}
        places = sorted(place for place in old if place > after)[:limit]
        keys = [old[place] for place in places]
        terminals = {key.key: row for key in keys if (row := self._only_ground(key))}
        return Candidates({key.key: key.bytes for key in keys}, terminals, max(places, default=after))

    @round_trip
    def count_collectable(self):
        return len(self._collectable())

    @round_trip
    def count_young(self, horizon):
        return sum(not self._is_old(key, horizon) for key in self._collectable())

    @round_trip
    def undeleted(self, after, limit):
        state, in_use = self._state, set(map(_pack_of, self._state.keys)) - {None}
        page = sorted(each for each in state.undeleted.items() if each[0] > after)[:limit]
        sizes = {stem: state.tombstones[stem].bytes for stem, _ in page if stem in state.tombstones}
        return [Undeleted(stem, bitmap, sizes.get(stem), _pack_of(stem) in in_use) for stem, bitmap in page]

    @round_trip
    def count_condemned(self):
        return len(keys_in(self._state.undeleted))

    @round_trip
    def uncondemned_members(self, packs):
        return {pack: sum(key.startswith(f"{pack}#") for key in self._state.keys) for pack in sorted(packs)}

    @round_trip
    def condemned_members(self, packs):
        found, tombstones = {pack: {} for pack in packs}, self._state.tombstones
        for key in sorted(key for key in tombstones if key.partition("#")[0] in found):
            found[_pack_of(key)][key] = not has_key(self._state.undeleted, key)
        return found

    @round_trip
    def untracked_packs(self, packs):
        expected = [*self._state.keys, *keys_in(self._state.undeleted)]
        return sorted(set(packs).difference(key.partition("#")[0] for key in expected))

    @round_trip
    def untracked_keys(self, keys):
        state = self._state
        unrecorded = {key: state.tombstones.get(key) for key in sorted(keys) if key not in state.keys}
        return {key: gone is not None for key, gone in unrecorded.items() if not has_key(state.undeleted, key)}

    @round_trip
    def note_pass(self, error, terminal_missing):
        pass
