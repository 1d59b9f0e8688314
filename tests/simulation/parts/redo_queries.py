"""The queries of a redo, over the log in memory. test_queries.py holds them equal to the SQL."""

from collections import namedtuple
from operator import attrgetter

from prefix_ledger.postgres.queries.redo import SET_ASIDE
from tests.simulation.parts.queries import Queries, round_trip

Retirement = namedtuple("Retirement", "rollout position launch outcome batch evidence")
Contents = namedtuple("Contents", "rollout attempt complete meta calls")
LaterCall = namedtuple("LaterCall", "rollout call weight_version")
Complete = namedtuple("Complete", "rollout attempt completed has_meta calls")
Emptied = namedtuple("Emptied", "rollout attempt")
Preparation = namedtuple("Preparation", "position evidence")
AbortedSave = namedtuple("AbortedSave", "checkpoint launch prepared weight_version label meta")


def _keys(rollout):
    return sorted((key for call in rollout.calls.values() for key in call.keys), key=attrgetter("recorded"))


def _gives_up_the_log(event):
    return event.type in ("end_redo", "commit", "finish", "restore") and "forward" not in event.answer


class RedoQueries(Queries):
    def _events(self, rollout, *types):
        return [each for each in self._log.events if each.type in types and each.command["rollout"] == rollout]

    def _begins(self, rollout, calls):
        return [each for each in self._events(rollout, "begin") if each.command["call"] in calls]

    def _completion_meta(self, rollout):
        return rollout.completed and self._log.event(rollout.completed).command.get("meta")

    def _place(self, key):
        begins = (each.position for each in self._begins(key.rollout, [key.call]))
        admitted = self._state.rollouts[key.rollout].admitted
        return next(at for at in begins if at > admitted) if key.tokens else key.recorded

    def _is_later(self, call, position):
        """Whether it gave no version, and grew in a launch that had repeated the `retire` at this position."""
        if not any(each.command.get("meta", {}).get("unversioned") for each in self._begins(call.rollout, [call.call])):
            return False
        retires = self._events(self._log.event(position).command.get("rollout"), "retire") if position else []
        return any(
            again.launch == each.launch and position <= again.position < each.position
            for each in self._events(call.rollout, "cut", "seal")
            if each.command["call"] == call.call
            for again in retires
        )

    @round_trip
    def undone_retirements(self):
        came_back = [each for each in self._rollouts() if each.redo_position]
        positions = [at for each in came_back for at in self._state.retired[each.rollout] if at >= each.redo_position]
        return [
            Retirement(
                event.command["rollout"],
                event.position,
                event.launch,
                *map(event.command.get, ("outcome", "batch", "evidence")),
            )
            for event in map(self._log.event, sorted(positions))
        ]

    @round_trip
    def waiting(self, names):
        return {each.rollout for each in self._rollouts() if each.redo_position and each.rollout in names}

    @round_trip
    def has_heard_of(self, version):
        return any(c.weight_version == version and not c.missing_shards() for c in self._state.checkpoints.values())

    @round_trip
    def contents(self, names):
        return [
            Contents(
                each.rollout,
                each.attempt,
                each.completed is not None,
                self._completion_meta(each),
                {key.call: key.digest for key in _keys(each)} or None,
            )
            for each in self._rollouts(names)
        ]

    @round_trip
    def newest_version_before(self, position):
        state = self._state
        versions = [key.weight_version for each in self._rollouts() for key in _keys(each) if key.recorded < position]
        return max([state.checkpoints[state.head].weight_version if state.head else 0, *versions])

    @round_trip
    def later_calls(self, version, position, names=None):
        found = []
        for call in (call for rollout in self._rollouts(names) for call in rollout.calls.values()):
            if keys := [key for key in call.keys if key.tokens and self._state.came_forward(key)]:
                newest = max(key.weight_version for key in keys)
                if newest > version or (not newest and keys[-1].recorded > position and self._is_later(call, position)):
                    found.append(LaterCall(call.rollout, call.call, newest))
        return found

    @round_trip
    def was_begun_before(self, rollout, call, position):
        begins = self._begins(rollout, [call])
        return bool(begins) and begins[-1].position < position

    @round_trip
    def any_restarted_since(self, rollout, call, others):
        begins = self._begins(rollout, [call])
        restarts = [each for each in self._begins(rollout, others) if "restart" in each.command]
        return bool(begins and restarts) and restarts[-1].position > begins[-1].position

    @round_trip
    def order_before_restarts(self, names):
        found = {}
        for each in self._rollouts(names):
            begins = [event.command for event in self._events(each.rollout, "begin") if event.position > each.admitted]
            if any("restart" in command for command in begins):
                found[each.rollout] = list(dict.fromkeys(command["call"] for command in begins))
        return found

    @round_trip
    def complete_rollouts(self):
        return [
            Complete(
                each.rollout,
                each.attempt,
                each.completed,
                self._completion_meta(each) is not None,
                [[key.call, key.recorded] for key in sorted(_keys(each), key=self._place)] or None,
            )
            for each in self._rollouts()
            if each.completed
        ]

    @round_trip
    def emptied(self, but):
        return [
            Emptied(each.rollout, each.attempt)
            for each in self._rollouts()
            if not (each.completed or each.redo_position or each.rollout in but)
            and not any(key.tokens for key in _keys(each))
            and any("#once-" not in event.command["call"] for event in self._events(each.rollout, "cut", "seal"))
        ]

    @round_trip
    def count_unsaved(self):
        return sum(each.redo_outcome == "trained" for each in (*self._state.redo_log(), *self._rollouts()))

    @round_trip
    def preparation(self, checkpoint):
        event = self._log.event(self._state.checkpoints[checkpoint].prepared)
        return Preparation(event.position, event.command.get("evidence"))

    @round_trip
    def other_saves(self, checkpoint):
        this = self._state.checkpoints[checkpoint]

        def goes_back(event):
            version = event.answer.get("weight_version") if event.type == "restore" else this.weight_version
            return version is None or version < this.weight_version

        return [
            (self._log.event(other.prepared).command.get("evidence") or {}).get("sketch")
            for other in self._state.checkpoints.values()
            if other.weight_version == this.weight_version and other.committed and other.label != SET_ASIDE
            if any(map(goes_back, self._log.events[other.prepared : this.prepared]))
        ]

    @round_trip
    def aborted_save(self, version):
        state = self._state
        for each in reversed(state.checkpoints.values() if state.redo else ()):
            if (
                (each.state, each.weight_version) == ("aborted", version)
                and all(fragment.position and not fragment.state_key for fragment in each.fragments.values())
                and not any(map(_gives_up_the_log, self._log.events[each.prepared :]))
            ):
                return AbortedSave(*attrgetter(*AbortedSave._fields)(each))
        return None
