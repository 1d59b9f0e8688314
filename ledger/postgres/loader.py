"""Loading the part of a run's state that a batch needs, in a fixed number of statements."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from operator import attrgetter, itemgetter
from typing import Any

from prefix_ledger.core.events import Event
from prefix_ledger.core.run_rules import newest_bearer
from prefix_ledger.core.state import Call, Capture, Checkpoint, Fragment, Key, Rollout, RunState, Shard, Tombstone
from prefix_ledger.postgres import log
from prefix_ledger.postgres import projections as p
from prefix_ledger.postgres.arrays import array_literal
from prefix_ledger.postgres.lookups import by_index
from prefix_ledger.postgres.needs import CallName, Needs
from prefix_ledger.postgres.projections import Projection, Row
from prefix_ledger.postgres.transaction import Statement, Transaction

Take = Callable[[list[Row]], None]


def _select(projection: Projection, condition: str = "true") -> str:
    return f"SELECT {projection.columns('t')} FROM {projection.table} AS t WHERE t.run = %(run)s AND {condition}"


def _for_each_name(query: str) -> str:
    # OFFSET 0 stops the planner from turning one index look-up per name into a join over the whole run.
    return f"SELECT found.* FROM unnest(%(names)s::text[]) AS w (name), LATERAL ({query} OFFSET 0) AS found"


def _for_each_call(query: str) -> str:
    wanted = "unnest(%(rollouts)s::text[], %(calls)s::text[]) AS w (rollout, call)"
    return f"SELECT found.* FROM {wanted}, LATERAL ({query} OFFSET 0) AS found"


_THIS_ROLLOUT = by_index("t.rollout", "w.name")
_THIS_CALL = "t.rollout = w.rollout AND t.call = w.call"
_EVENTS_BY_ID = _for_each_name(
    f"SELECT {', '.join(log.EVENT_COLUMNS)} FROM ledger_state.events WHERE run = %(run)s AND {by_index('id', 'w.name')}"
)
_ROLLOUTS = _for_each_name(_select(p.ROLLOUTS, _THIS_ROLLOUT))
_ROLLOUTS_OF_SHARDS = _for_each_name(_select(p.ROLLOUTS, by_index("t.shard", "w.name")))
_RETIRED = _for_each_name(_select(p.RETIRED, "t.rollout = w.name"))
_KEYS = _for_each_name(_select(p.KEYS, by_index("t.key", "w.name")))
_TOMBSTONES = _for_each_name(_select(p.TOMBSTONES, "t.key = w.name"))
_CAPTURES = _for_each_name(_select(p.CAPTURES, _THIS_ROLLOUT))
_SHARDS = _for_each_name(_select(p.SHARDS, "t.shard = w.name"))
_CLAIMS = _for_each_call(_select(p.CLAIMS, _THIS_CALL))
_CLAIMS_OF_ROLLOUTS = _for_each_name(_select(p.CLAIMS, "t.rollout = w.name"))
_KEYS_OF_CALLS = _for_each_call(_select(p.KEYS, f"{_THIS_CALL} AND t.died IS NULL ORDER BY t.recorded"))
_ENDS_OF_CALLS = _for_each_call(_select(p.KEYS, f"{_THIS_CALL} AND t.died IS NULL ORDER BY t.recorded DESC LIMIT 1"))
_KEYS_OF_ROLLOUTS = _for_each_name(_select(p.KEYS, f"t.died IS NULL AND {_THIS_ROLLOUT}"))
_CHECKPOINTS = _select(p.CHECKPOINTS, "t.checkpoint = ANY (%(numbers)s::bigint[])")
_ALL_FRAGMENTS = _select(p.FRAGMENTS, "t.checkpoint = ANY (%(numbers)s::bigint[])")
_FRAGMENTS = f"{_ALL_FRAGMENTS} AND t.shard = ANY (%(names)s::text[])"
_RUNNING_CALLS = _for_each_name(f"""
SELECT c.rollout, c.call FROM ledger_state.rollouts AS o, LATERAL (
    SELECT rollout, call FROM ledger_state.claims
    WHERE run = o.run AND rollout = o.rollout AND unsealed AND holder = o.attempt OFFSET 0) AS c
WHERE o.run = %(run)s AND {by_index("o.shard", "w.name")}
""")
_CALLS_WITH_NEWER_WEIGHTS = """
SELECT DISTINCT rollout, call FROM ledger_state.keys
WHERE run = %(run)s AND died IS NULL AND weight_version > %(version)s
"""


class Loader:
    """Fills `state`, which comes with the run's own row, and remembers each row as it was loaded."""

    def __init__(self, transaction: Transaction, run: int, name: str, state: RunState) -> None:
        self._transaction, self._run, self._name, self._state = transaction, run, name, state
        self._queued: list[tuple[Callable[[], Statement], Take]] = []
        self.loaded: defaultdict[Projection, dict[Any, Row]] = defaultdict(dict)
        self.by_id: dict[str, Event] = {}

    def load(self, needs: Needs) -> None:
        self._find_unnamed_calls(needs)
        self._load_what_is_named(needs)
        self._load_what_that_leads_to(needs)
        self._attach_calls()
        self._load_prefixes_listed_short(needs)

    def _find_unnamed_calls(self, needs: Needs) -> None:
        def add(calls: list[Row]) -> None:
            needs.call_ends.update(calls)
            needs.rollouts.update(rollout for rollout, _ in calls)

        self._ask_by_name(_RUNNING_CALLS, needs.contributing_shards, add)
        if needs.oldest_prepare is not None and needs.oldest_prepare < self._state.newest_weights:
            self._ask(_CALLS_WITH_NEWER_WEIGHTS, add, version=needs.oldest_prepare)
        self._fetch()

    def _load_what_is_named(self, needs: Needs) -> None:
        state = self._state
        if needs.all_rollouts:
            self._ask(_select(p.ROLLOUTS), self._add_rollouts)
        elif needs.populated_shards:
            self._ask_by_name(_ROLLOUTS_OF_SHARDS, needs.populated_shards, self._add_rollouts)
            self._fetch()
        if not needs.all_rollouts:
            self._ask_by_name(_ROLLOUTS, needs.rollouts - state.rollouts.keys(), self._add_rollouts)
        # Look-ups that mostly find nothing follow ones with many rows: the server does them while Python takes those.
        self._ask_by_name(_EVENTS_BY_ID, needs.ids, self._add_events)
        self._ask_by_name(_KEYS, needs.judged_keys, self._add_keys)
        self._ask_by_name(_TOMBSTONES, needs.judged_keys | needs.deleted_keys, self._add_tombstones)
        if needs.retained_checkpoints:
            self._ask(_select(p.CHECKPOINTS, "t.ended IS NULL"), self._add_checkpoints)
        needs.checkpoints.update(filter(None, [state.open, state.head if needs.populated_shards else None]))
        if needs.checkpoints:
            self._ask(_CHECKPOINTS, self._add_checkpoints, numbers=array_literal(needs.checkpoints))
        if needs.holders:
            self._ask(_select(p.HOLDS), lambda rows: state.holds.update(self._fresh(p.HOLDS, rows)))
        self._fetch()

    def _load_what_that_leads_to(self, needs: Needs) -> None:
        state = self._state
        self._ask_by_name(_RETIRED, needs.rollouts - state.rollouts.keys(), self._add_retired)
        if needs.holders:
            owners = {key.rollout for key in state.keys.values() if key.rollout is not None}
            self._ask_by_name(_CAPTURES, owners, self._add_captures)

        whole = needs.whole_rollouts & state.rollouts.keys()
        partial = state.rollouts.keys() - whole
        whole_calls = {call for call in needs.whole_calls if call[0] in partial}
        ends = {call for call in needs.call_ends if call[0] in partial} - whole_calls
        self._ask_by_name(_CLAIMS_OF_ROLLOUTS, whole, self._add_claims)
        self._ask_by_name(_KEYS_OF_ROLLOUTS, whole, self._add_keys)
        self._ask_by_call(_CLAIMS, whole_calls | ends, self._add_claims)
        self._ask_by_name(_TOMBSTONES, needs.new_keys, self._add_tombstones)
        self._ask_by_call(_KEYS_OF_CALLS, whole_calls, self._add_keys)
        self._ask_by_call(_ENDS_OF_CALLS, ends, self._add_keys)
        self._ask_by_name(_KEYS, needs.new_keys, self._add_keys)

        chosen = {state.head, *needs.checkpoints, *(newest_bearer(state, label) for label in needs.labels)}
        numbers = array_literal(chosen & state.checkpoints.keys())
        shards = needs.shards | state.homes.keys()
        if needs.all_shards:
            self._ask(_select(p.SHARDS), self._add_shards)
            self._ask(_ALL_FRAGMENTS, self._add_fragments, numbers=numbers)
        else:
            self._ask_by_name(_SHARDS, shards, self._add_shards)
            if state.checkpoints:
                self._ask_by_name(_FRAGMENTS, shards, self._add_fragments, numbers=numbers)
        self._fetch()

    def _load_prefixes_listed_short(self, needs: Needs) -> None:
        """A fragment nearly always lists where a prefix ends. Only where it does not are the earlier chunks needed."""
        short = set()
        for (rollout, name), tokens in needs.listed_ends:
            call = self._state.rollouts[rollout].calls.get(name) if rollout in self._state.rollouts else None
            if call is not None and 0 < tokens < call.tokens:
                short.add((rollout, name))
        if short:
            self._ask_by_call(_KEYS_OF_CALLS, short, self._add_keys)
            self._fetch()
            self._attach_calls()

    def _attach_calls(self) -> None:
        """Gives each call its loaded live keys, oldest first.

        A key that was loaded by name may leave a gap in a prefix, or stand in a call that was not asked for. No rule
        reads either: whatever reads more than a call's end has asked for all of it.
        """
        rollouts = self._state.rollouts
        attached: set[CallName] = set()
        for key in sorted(self._state.keys.values(), key=attrgetter("recorded")):
            if key.died is not None or key.call is None or key.rollout not in rollouts:
                continue
            calls = rollouts[key.rollout].calls
            call = calls.get(key.call) or calls.setdefault(key.call, Call.left_with(key))
            if (key.rollout, key.call) in attached:
                call.keys.append(key)
            else:
                attached.add((key.rollout, key.call))
                call.keys = [key]

    def _ask(self, query: str, take: Take, later: Callable[[], dict[str, str]] = dict, **parameters: object) -> None:
        """`later` builds the large parameters when their turn comes, while the server is busy with earlier ones."""
        self._queued.append((lambda: (query, {"run": self._run, **parameters, **later()}), take))

    def _ask_by_name(self, query: str, names: Collection[str], take: Take, numbers: str = "") -> None:
        if names:  # sorted, neighbours share index pages
            self._ask(query, take, lambda: {"names": array_literal(sorted(names))}, numbers=numbers)

    def _ask_by_call(self, query: str, calls: Collection[CallName], take: Take) -> None:
        def arrays() -> dict[str, str]:
            rollouts, names = zip(*sorted(calls, key=itemgetter(0)), strict=True)
            return {"rollouts": array_literal(rollouts), "calls": array_literal(names)}

        if calls:
            self._ask(query, take, arrays)

    def _fetch(self) -> None:
        queued, self._queued = self._queued, []
        statements = (build() for build, _ in queued)
        for (_, take), rows in zip(queued, self._transaction.stream(statements), strict=True):
            take(rows)

    def _fresh(self, projection: Projection, rows: list[Row]) -> list[Row]:
        """The rows that were not loaded before, so that each thing has one object."""
        loaded, identity = self.loaded[projection], projection.identity
        return [row for row in rows if loaded.setdefault(identity(row), row) is row]

    def _add_events(self, rows: list[Row]) -> None:
        events = (log.event_from(self._name, row) for row in rows)
        self.by_id.update((event.command["id"], event) for event in events)

    def _add_keys(self, rows: list[Row]) -> None:
        self._state.keys.update((row[0], Key(*row)) for row in self._fresh(p.KEYS, rows))

    def _add_tombstones(self, rows: list[Row]) -> None:
        self._state.tombstones.update((row[0], Tombstone(*row)) for row in self._fresh(p.TOMBSTONES, rows))

    def _add_shards(self, rows: list[Row]) -> None:
        self._state.shards.update((row[0], Shard(*row)) for row in self._fresh(p.SHARDS, rows))

    def _add_checkpoints(self, rows: list[Row]) -> None:
        self._state.checkpoints.update((row[0], Checkpoint(*row)) for row in self._fresh(p.CHECKPOINTS, rows))

    def _add_rollouts(self, rows: list[Row]) -> None:
        for row in self._fresh(p.ROLLOUTS, rows):
            self._state.add_rollout(Rollout(*row))

    def _add_retired(self, rows: list[Row]) -> None:
        for rollout, position in self._fresh(p.RETIRED, rows):
            self._state.retired.setdefault(rollout, []).append(position)

    def _add_claims(self, rows: list[Row]) -> None:
        for row in self._fresh(p.CLAIMS, rows):
            self._state.rollouts[row[0]].calls[row[1]] = Call(*row)

    def _add_fragments(self, rows: list[Row]) -> None:
        for row in self._fresh(p.FRAGMENTS, rows):
            self._state.checkpoints[row[0]].fragments[row[1]] = Fragment(*row)

    def _add_captures(self, rows: list[Row]) -> None:
        for row in self._fresh(p.CAPTURES, rows):
            self._state.captures.setdefault(row[0], {})[row[1]] = Capture(*row)
