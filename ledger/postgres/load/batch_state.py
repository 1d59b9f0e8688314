"""Loading the part of a run's state that some commands need, in a few round trips."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Set
from operator import attrgetter
from typing import Any, NamedTuple

from prefix_ledger.core import key_sets
from prefix_ledger.core.events import Event
from prefix_ledger.core.rules.runs import newest_bearer
from prefix_ledger.core.state import Call, Capture, Checkpoint, Fragment, Key, Rollout, RunState, Shard, Tombstone
from prefix_ledger.postgres import log
from prefix_ledger.postgres import projections as p
from prefix_ledger.postgres.arrays import array_literal
from prefix_ledger.postgres.load import statements
from prefix_ledger.postgres.load.scope import CallName, Scope
from prefix_ledger.postgres.load.unused_names import screen
from prefix_ledger.postgres.projections import Projection, Row
from prefix_ledger.postgres.write.messages import Statement
from prefix_ledger.postgres.write.transaction import Change

Take = Callable[[list[Row]], None]

_CLAIM_AT = len(p.ROLLOUTS.names)
_KEY_AT = _CLAIM_AT + len(p.CLAIMS.names)


class Hints(NamedTuple):
    """What the commands before these needed. A right guess saves a round trip, and a wrong one does no harm."""

    shards: Set[str] = frozenset()
    open: int | None = None


class Loader:
    """Fills `state`, and remembers each row as it was loaded."""

    def __init__(self, run: int, name: str, needs: Scope, hints: Hints) -> None:
        self._run, self._name, self._needs = run, name, needs
        self._statements: list[Statement] = []
        self._takes: list[Take] = []
        self._asked: defaultdict[object, set[Any]] = defaultdict(set)
        self.state = RunState()
        self.loaded: defaultdict[Projection, dict[Any, Row]] = defaultdict(dict)
        self.by_id: dict[str, Event] = {}
        self._ask_for_what_is_named(hints)

    def load_what_is_asked_for(self, change: Change) -> None:
        """One round trip. The first is for what follows from the commands alone."""
        statements, takes, self._statements, self._takes = self._statements, self._takes, [], []
        for take, rows in zip(takes, change.run(statements), strict=True):
            take(rows)

    def load_the_rest(self, change: Change) -> None:
        """`state` must have the run's own row by now."""
        needs = self._needs
        if needs.is_wide:
            self._ask_for_calls_left_by_the_redo()
            self._find_calls_with_newer_weights(change)
            self._ask_for_rollouts_and_calls()
            self._fetch(change)
        self._ask_for_what_that_leads_to()
        self._fetch(change)
        self._attach_calls()
        if short := self._prefixes_listed_short():
            self._ask_by_call(statements.WHOLE_CALLS, short, self._add_calls)
            self._fetch(change)
            self._attach_calls()

    def _ask_for_calls_left_by_the_redo(self) -> None:
        """Whole, since `end_redo` lets all their keys go. One search serves every `end_redo` of the batch."""
        endings, forwarded_at = self._needs.redo_endings, self.state.forwarded_at
        if endings and forwarded_at:
            self._ask(
                statements.CALLS_THAT_A_REDO_MAY_LEAVE,
                self._needs.whole_calls.update,
                forwarded_at=forwarded_at,
                version=min(each["weight_version"] for each in endings),
                after=min(
                    (each["unversioned"]["after"] for each in endings if "unversioned" in each), default=forwarded_at
                ),
            )

    def _find_calls_with_newer_weights(self, change: Change) -> None:
        """Those that refuse a `prepare`, and those that came forward and make a `fragment` capture no calls."""
        state, needs = self.state, self._needs
        prepared = state.newest_weights if needs.oldest_prepare is None else needs.oldest_prepare
        if prepared < state.newest_weights:
            since = state.forwarded_at or 0
            self._ask(statements.CALLS_THAT_BAR_A_PREPARE, needs.call_ends.update, version=prepared, forwarded_at=since)
        if state.forwarded_at and needs.contributing_shards:
            version = min(
                [prepared, *(each.weight_version for each in state.checkpoints.values() if each.state == "open")]
            )
            if version < state.newest_weights:
                # A `reshard` may first move any rollout to a contributing shard.
                shards = array_literal(list(state.homes if needs.all_rollouts else needs.contributing_shards))
                self._ask(statements.CALLS_TOO_NEW_TO_CAPTURE, needs.call_ends.update, version=version, names=shards)
        self._fetch(change)

    def _ask_for_what_is_named(self, hints: Hints) -> None:
        needs = self._needs
        if needs.all_rollouts:
            self._ask(statements.ALL_ROLLOUTS, self._add_rollouts)
        else:
            self._ask_by_name(
                statements.ROLLOUTS_OF_SHARDS, needs.populated_shards - needs.contributing_shards, self._add_rollouts
            )
        unscreened = needs.contributing_shards - needs.screened_shards
        self._ask_by_name(statements.ENDS_OF_RUNNING_CALLS, unscreened, self._add_running_calls)
        if not needs.is_wide:  # else those may have brought most of them
            self._ask_for_rollouts_and_calls()
        self._ask_by_name(statements.RETIRED, needs.admitted, self._add_retired)
        if needs.ids or needs.new_keys:
            self.ask(screen(self._run, needs.ids, needs.new_keys), self._ask_for_what_may_be_used)
        self._ask_by_name(statements.UNDELETED, needs.stems, self._add_undeleted)
        if needs.retained_checkpoints:
            self._ask(statements.RETAINED_CHECKPOINTS, self._add_checkpoints)
        if needs.holds:
            self._ask(statements.HOLDS, lambda rows: self.state.holds.update(self._fresh(p.HOLDS, rows)))
        if needs.all_shards:
            self._ask(statements.ALL_SHARDS, self._add_shards)
        self._ask_by_name(statements.KEYS, needs.judged_keys, self._add_keys)
        self._ask_by_name(statements.TOMBSTONES, needs.judged_keys, self._add_tombstones)
        likely = hints.shards if needs.rollouts else frozenset()
        self._ask_for_shards(needs.shards | likely, {hints.open, *needs.checkpoints})

    def _ask_for_rollouts_and_calls(self) -> None:
        needs = self._needs
        whole_calls, ends = needs.whole_calls, needs.call_ends - needs.whole_calls
        if whole := needs.whole_rollouts:
            whole_calls, ends = ({call for call in calls if call[0] not in whole} for calls in (whole_calls, ends))
        self._ask_by_call(statements.WHOLE_CALLS, whole_calls, self._add_calls)
        self._ask_by_call(statements.ENDS_OF_CALLS, ends, self._add_calls)
        if others := needs.rollouts - self.state.rollouts.keys():
            others.difference_update([call[0] for calls in (whole_calls, ends) for call in calls])
            self._ask_by_name(statements.ROLLOUTS, others, self._add_rollouts)
        self._ask_by_name(statements.CLAIMS_OF_ROLLOUTS, whole, self._add_claims)
        self._ask_by_name(statements.KEYS_OF_ROLLOUTS, whole, self._add_keys)

    def _ask_for_what_may_be_used(self, screened: list[Row]) -> None:
        [(some_id, some_key)] = screened
        if some_id:
            self._ask_by_name(statements.EVENTS_BY_ID, self._needs.ids, self._add_events)
        if some_key:
            self._ask_by_name(statements.KEYS, self._needs.new_keys, self._add_keys)
            self._ask_by_name(statements.TOMBSTONES, self._needs.new_keys, self._add_tombstones)

    def _ask_for_what_that_leads_to(self) -> None:
        state, needs = self.state, self._needs
        self._ask_by_name(statements.RETIRED, needs.rollouts - state.rollouts.keys(), self._add_retired)
        if needs.judged_keys:
            owners = {key.rollout for key in state.keys.values() if key.rollout}
            self._ask_by_name(statements.CAPTURES, owners, self._add_captures)
        if needs.deleted_keys:
            # A key that is undeleted needs no tombstone to show that it is condemned, unless it is deleted twice here.
            expected = state.undeleted if needs.deletes == 1 else {}
            unexpected = key_sets.keys_in(key_sets.without(needs.deleted_keys, expected))
            self._ask_by_name(statements.TOMBSTONES, set(unexpected), self._add_tombstones)
        numbers = {state.open, *needs.checkpoints, *(newest_bearer(state, label) for label in needs.labels)}
        if needs.populated_shards or (needs.all_shards and needs.retained_checkpoints):
            numbers.add(state.head)
        self._ask_for_shards(needs.shards | state.homes.keys(), numbers)

    def _ask_for_shards(self, shards: Set[str], checkpoints: Set[int | None]) -> None:
        """And for the checkpoints, with those shards' fragments."""
        numbers = {number for number in checkpoints if number is not None}
        self._ask_by_name(statements.CHECKPOINTS, numbers - self.state.checkpoints.keys(), self._add_checkpoints)
        if self._needs.all_shards:
            self._ask_by_name(statements.ALL_FRAGMENTS, numbers, self._add_fragments)
            return
        self._ask_by_name(statements.SHARDS, shards, self._add_shards)
        for number in numbers:
            self._ask_by_name(statements.FRAGMENTS, shards, self._add_fragments, checkpoint=number)

    def _prefixes_listed_short(self) -> set[CallName]:
        """A fragment nearly always lists where a prefix ends. Only where it does not are the earlier chunks needed."""
        short, rollouts = set(), self.state.rollouts
        for (rollout, name), tokens in self._needs.listed_ends:
            call = rollouts[rollout].calls.get(name) if rollout in rollouts else None
            if call is not None and 0 < tokens < call.tokens:
                short.add((rollout, name))
        return short

    def _attach_calls(self) -> None:
        """Gives each call its loaded live keys, oldest first.

        A key that was loaded by name may leave a gap in a prefix, or stand in a call that was not asked for. No rule
        reads either: whatever reads more than a call's end has asked for all of it.
        """
        rollouts = self.state.rollouts
        for rollout in rollouts.values():
            for call in rollout.calls.values():
                call.keys.clear()
        for key in sorted(self.state.keys.values(), key=attrgetter("recorded")):
            if key.died is None and key.call is not None and key.rollout in rollouts:
                calls = rollouts[key.rollout].calls
                (calls.get(key.call) or calls.setdefault(key.call, Call.left_with(key))).keys.append(key)

    def ask(self, statement: Statement, take: Take) -> None:
        """`take` gets the statement's rows after the next round trip."""
        self._statements.append(statement)
        self._takes.append(take)

    def _ask(self, query: str, take: Take, **parameters: object) -> None:
        self.ask((query, {"run": self._run, **parameters}), take)

    def _not_yet_asked(self, question: object, wanted: Set[Any]) -> list[Any]:
        """Sorted, since neighbours share index pages."""
        asked = self._asked[question]
        new = sorted(wanted - asked)
        asked.update(new)
        return new

    def _ask_by_name(self, query: str, names: Set[Any], take: Take, checkpoint: int | None = None) -> None:
        if names and (new := self._not_yet_asked((query, checkpoint), names)):
            self._ask(query, take, names=array_literal(new), checkpoint=checkpoint)

    def _ask_by_call(self, query: str, calls: Set[CallName], take: Take) -> None:
        if calls and (new := self._not_yet_asked(query, calls)):
            rollouts, names = zip(*new, strict=True)
            self._ask(query, take, rollouts=array_literal(rollouts), calls=array_literal(names))

    def _fetch(self, change: Change) -> None:
        if self._statements:
            self.load_what_is_asked_for(change)

    def _fresh(self, projection: Projection, rows: list[Row]) -> list[Row]:
        """The rows that were not loaded before, so that each thing has one object."""
        loaded, identity = self.loaded[projection], projection.identity
        return [row for row in rows if loaded.setdefault(identity(row), row) is row]

    def _add_calls(self, rows: list[Row]) -> None:
        self._add_rollouts([row[:_CLAIM_AT] for row in rows])
        self._add_claims([row[_CLAIM_AT:_KEY_AT] for row in rows if row[_CLAIM_AT] is not None])
        self._add_keys([row[_KEY_AT:] for row in rows if row[_KEY_AT] is not None])

    def _add_running_calls(self, rows: list[Row]) -> None:
        self._add_calls(rows)
        self._asked[statements.ENDS_OF_CALLS].update([row[_CLAIM_AT : _CLAIM_AT + 2] for row in rows])

    def _add_events(self, rows: list[Row]) -> None:
        events = (log.event_from(self._name, row) for row in rows)
        self.by_id.update((event.command["id"], event) for event in events)

    def _add_keys(self, rows: list[Row]) -> None:
        self.state.keys.update({row[0]: Key(*row) for row in self._fresh(p.KEYS, rows)})

    def _add_tombstones(self, rows: list[Row]) -> None:
        self.state.tombstones.update({row[0]: Tombstone(*row) for row in self._fresh(p.TOMBSTONES, rows)})

    def _add_undeleted(self, rows: list[Row]) -> None:
        for stem, bitmap in self._fresh(p.UNDELETED, rows):
            self.state.undeleted[stem] = key_sets.from_bytes(bitmap)

    def _add_shards(self, rows: list[Row]) -> None:
        for row in self._fresh(p.SHARDS, rows):
            self.state.shards[row[0]] = Shard(*row)

    def _add_checkpoints(self, rows: list[Row]) -> None:
        for row in self._fresh(p.CHECKPOINTS, rows):
            self.state.checkpoints[row[0]] = Checkpoint(*row)

    def _add_rollouts(self, rows: list[Row]) -> None:
        for row in self._fresh(p.ROLLOUTS, rows):
            self.state.add_rollout(Rollout(*row))

    def _add_retired(self, rows: list[Row]) -> None:
        for rollout, position in self._fresh(p.RETIRED, rows):
            self.state.retired.setdefault(rollout, []).append(position)

    def _add_claims(self, rows: list[Row]) -> None:
        rollouts = self.state.rollouts
        for row in self._fresh(p.CLAIMS, rows):
            rollouts[row[0]].calls[row[1]] = Call(*row)

    def _add_fragments(self, rows: list[Row]) -> None:
        for row in self._fresh(p.FRAGMENTS, rows):
            self.state.checkpoints[row[0]].fragments[row[1]] = Fragment(*row)

    def _add_captures(self, rows: list[Row]) -> None:
        for row in self._fresh(p.CAPTURES, rows):
            self.state.captures.setdefault(row[0], {})[row[1]] = Capture(*row)
