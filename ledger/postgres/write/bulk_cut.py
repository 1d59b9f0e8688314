"""Loading, deciding and writing a flush as columns, with no object and no JSON for any of its cuts.

The core's rule decides each cut. The write is the set-based form of `_cut` in core/effects.py.
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import add

from prefix_ledger.core.commands import Command
from prefix_ledger.core.events import EVENT_VERSION
from prefix_ledger.core.rules.decisions import decide
from prefix_ledger.core.state import Call, Key, Rollout, RunState
from prefix_ledger.postgres.arrays import array_literal
from prefix_ledger.postgres.load import statements
from prefix_ledger.postgres.load.scope import Scope
from prefix_ledger.postgres.load.unused_names import screen_flush
from prefix_ledger.postgres.projections import Row
from prefix_ledger.postgres.write.flush import Flush
from prefix_ledger.postgres.write.projector import Segment
from prefix_ledger.postgres.write.run_row import RunRow
from prefix_ledger.postgres.write.transaction import Change

_LARGEST_INTEGER = 2**31 - 1
_LINES = {
    name: f"string_to_table(%({name})s::text COLLATE \"C\", E'\\n')"
    for name in ("rollout", "call", "digest", "admission")
}
_NTH = "generate_series(0, %(cuts)s - 1)"
_FIRST = "(SELECT ledger_state.placed(%(position)s))"
_WRITES = (
    f"""
INSERT INTO ledger_state.flushes (run, cuts, position, incarnation, first_member, pack, first_id, last_id)
VALUES (%(run)s, %(cuts)s, {_FIRST}, %(incarnation)s::bigint, %(member)s, %(pack)s, %(first_id)s, %(last_id)s)
""",
    f"""
INSERT INTO ledger_state.events (run, version, writer, launch, op, position, cut_nth, rollout, call, cut_digest,
    cut_attempt, cut_offset, cut_tokens, cut_bytes, cut_weights)
SELECT %(run)s, {EVENT_VERSION}, %(writer)s, %(launch)s, 'cut', {_FIRST} + {_NTH}, {_NTH}, {_LINES["rollout"]},
    {_LINES["call"]}, decode({_LINES["digest"]}, 'hex'), unnest(%(attempt)s::integer[]), unnest(%(offset)s::integer[]),
    unnest(%(tokens)s::integer[]), unnest(%(bytes)s::integer[]), unnest(%(weight_version)s::integer[])
""",
    f"""
INSERT INTO ledger_state.keys (run, key, kind, digest, recorded, born, rollout, call, attempt, tokens, weight_version,
    bytes, admission, prompt_tokens, max_tokens)
SELECT %(run)s, %(pack)s || '#' || %(member)s + {_NTH}, 'chunk', {_LINES["digest"]}, {_FIRST} + {_NTH},
    {_FIRST} + {_NTH}, {_LINES["rollout"]}, {_LINES["call"]}, unnest(%(attempt)s::bigint[]),
    unnest(%(end)s::bigint[]), unnest(%(weight_version)s::bigint[]), unnest(%(bytes)s::bigint[]), {_LINES["admission"]},
    unnest(%(prompt_tokens)s::bigint[]), unnest(%(max_tokens)s::bigint[])
""",
)


def append_cuts(change: Change, run: RunRow, writer: int, flush: Flush) -> set[str] | None:
    """Appends the cuts if the rules accept all of them, and gives their shards. If not, it writes nothing."""
    cuts, segment = flush.cuts, Segment(change, run, Scope(shards=set(run.hints.shards)))
    state, names = segment.state, {"rollout": "\n".join(cuts.rollout), "call": "\n".join(cuts.call)}
    screened: list[Row] = []
    found: list[Row] = []

    def take_ends(rows: list[Row]) -> None:
        found.extend(rows)
        state.homes.update((shard, {}) for shard in {row[0] for row in rows})  # so that those shards are loaded

    segment.loader.ask(screen_flush(run.id, flush), screened.extend)
    segment.loader.ask((statements.ENDS_TO_CUT, {"run": run.id, **names}), take_ends)
    segment.load()
    ends = list(map(add, cuts.offset, cuts.tokens))
    largest = max(map(max, (ends, cuts.attempt, cuts.weight_version, [*filter(None, cuts.bytes), 0])))
    [(may_be_used,)] = screened
    if may_be_used or len(found) < len(flush) or largest > _LARGEST_INTEGER or not _are_accepted(state, flush, found):
        return None
    *_, admissions, prompt_tokens, max_tokens = zip(*found, strict=True)
    numbers = {name: getattr(cuts, name) for name in ("attempt", "weight_version", "offset", "tokens", "bytes")}
    numbers.update(end=ends, prompt_tokens=prompt_tokens, max_tokens=max_tokens)
    parameters = {
        "run": run.id,
        "writer": writer,
        "position": state.position + 1,
        "cuts": len(flush),
        "launch": flush.launch,
        "incarnation": flush.incarnation,
        "pack": flush.pack,
        "member": flush.first_member,
        "first_id": flush.id(0),
        "last_id": flush.id(len(flush) - 1),
        "digest": "\n".join(cuts.digest),
        "admission": "\n".join(admissions),
        **names,
        **{name: array_literal(values) for name, values in numbers.items()},
    }
    for query in _WRITES:
        change.send((query, parameters))
    state.position += len(flush)
    state.newest_weights = max(state.newest_weights, *cuts.weight_version)
    segment.write(())
    return set(state.homes)


def _are_accepted(state: RunState, flush: Flush, found: Sequence[Row]) -> bool:
    """One set of objects stands for each call in turn. A field that is not loaded is unset, and raises if read."""
    rollout, call, last = Rollout.__new__(Rollout), Call.__new__(Call), Key.__new__(Key)
    cut: Command = {"op": "cut", "launch": flush.launch, "incarnation": flush.incarnation, "key": flush.key(0)}
    cuts = flush.cuts
    sent = zip(cuts.rollout, cuts.call, cuts.attempt, cuts.weight_version, cuts.offset, cuts.tokens, strict=True)
    for fields, row in zip(sent, found, strict=True):
        cut["rollout"], cut["call"], cut["attempt"], cut["weight_version"], cut["offset"], cut["tokens"] = fields
        (
            rollout.shard, rollout.attempt, rollout.admitted, rollout.completed, call.holder, call.unsealed,
            last.tokens, last.weight_version, call.admission, call.prompt_tokens, call.max_tokens,
        ) = row  # fmt: skip
        rollout.rollout, rollout.calls, state.rollouts = fields[0], {fields[1]: call}, {fields[0]: rollout}
        call.keys = [] if last.tokens is None else [last]
        if not decide(state, cut).answer["ok"]:
            return False
    state.rollouts = {}
    return True
