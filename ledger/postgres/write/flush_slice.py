"""Loading, deciding and writing a slice of a flush as columns. It is all or nothing: one refusal leaves it unwritten.

The core's rule decides each cut. The write is the set-based form of `_cut` in core/effects.py.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from operator import add

from prefix_ledger.core.commands import Command
from prefix_ledger.core.events import EVENT_VERSION
from prefix_ledger.core.rules.decisions import decide
from prefix_ledger.core.state import Call, Key, Rollout
from prefix_ledger.postgres.arrays import array_literal
from prefix_ledger.postgres.load import statements
from prefix_ledger.postgres.load.batch_state import Hints
from prefix_ledger.postgres.load.scope import Scope
from prefix_ledger.postgres.projections import Row
from prefix_ledger.postgres.write.flush import Flush
from prefix_ledger.postgres.write.projector import LockedRun, Segment
from prefix_ledger.postgres.write.transaction import Statement, Transaction

_LARGEST_INTEGER = 2**31 - 1
_LINES = {
    name: f"string_to_table(%({name})s::text COLLATE \"C\", E'\\n')"
    for name in ("rollout", "call", "digest", "admission")
}
_NTH = "generate_series(0, %(cuts)s - 1)"
_WRITES = (
    """
INSERT INTO ledger_state.flushes (run, cuts, position, incarnation, first_member, pack, first_id, last_id)
VALUES (%(run)s, %(cuts)s, %(position)s, %(incarnation)s::bigint, %(member)s, %(pack)s, %(first_id)s, %(last_id)s)
""",
    f"""
INSERT INTO ledger_state.events (run, version, writer, launch, op, position, cut_nth, rollout, call, cut_digest,
    cut_attempt, cut_offset, cut_tokens, cut_bytes, cut_weights)
SELECT %(run)s, {EVENT_VERSION}, %(writer)s, %(launch)s, 'cut', %(position)s + {_NTH}, {_NTH}, {_LINES["rollout"]},
    {_LINES["call"]}, decode({_LINES["digest"]}, 'hex'), unnest(%(attempt)s::integer[]), unnest(%(offset)s::integer[]),
    unnest(%(tokens)s::integer[]), unnest(%(bytes)s::integer[]), unnest(%(weight_version)s::integer[])
""",
    f"""
INSERT INTO ledger_state.keys (run, key, kind, digest, recorded, born, rollout, call, attempt, tokens, weight_version,
    bytes, admission, prompt_tokens, max_tokens)
SELECT %(run)s, %(pack)s || '#' || %(member)s + {_NTH}, 'chunk', {_LINES["digest"]}, %(position)s + {_NTH},
    %(position)s + {_NTH}, {_LINES["rollout"]}, {_LINES["call"]}, unnest(%(attempt)s::bigint[]),
    unnest(%(end)s::bigint[]), unnest(%(weight_version)s::bigint[]), unnest(%(bytes)s::bigint[]), {_LINES["admission"]},
    unnest(%(prompt_tokens)s::bigint[]), unnest(%(max_tokens)s::bigint[])
""",
)


class FlushSlice:
    def __init__(self, run: int, flush: Flush, hints: Hints) -> None:
        self.run, self.flush = run, flush
        self._segment = Segment(run, flush.run, Scope(shards=set(hints.shards)), hints)
        self._names = {"rollout": "\n".join(flush.cuts.rollout), "call": "\n".join(flush.cuts.call)}
        self.first_reads = [(statements.ENDS_TO_CUT, {"run": run, **self._names}), *self._segment.first_reads]
        self.shards: set[str] = set()

    def append(self, transaction: Transaction, run: LockedRun, writer: int, first_rows: Iterable[list[Row]]) -> bool:
        """Gives whether it did. Otherwise nothing has changed, and the cuts have to be decided singly."""
        state, cuts, rows = self._segment.state, self.flush.cuts, iter(first_rows)
        found, ends = next(rows), list(map(add, cuts.offset, cuts.tokens))
        numbers = (ends, cuts.attempt, cuts.weight_version, [*filter(None, cuts.bytes), 0])
        if len(found) < len(self.flush) or max(map(max, numbers)) > _LARGEST_INTEGER:
            return False
        self.shards = {row[0] for row in found}
        state.homes.update((shard, {}) for shard in self.shards)  # so that they are loaded
        self._segment.load(transaction, run, rows)
        if not self._are_accepted(found):
            return False
        transaction.start(self._writes(state.position + 1, writer, ends, found))
        state.position += len(self.flush)
        state.newest_weights = max(state.newest_weights, *cuts.weight_version)
        for statement in self._segment.writes(run, ()):
            transaction.send(statement)
        return True

    def _are_accepted(self, found: Sequence[Row]) -> bool:
        """One set of objects stands for each call in turn. A field that is not loaded is unset, and raises if read."""
        flush, state = self.flush, self._segment.state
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

    def _writes(self, position: int, writer: int, ends: list[int], found: Sequence[Row]) -> Iterator[Statement]:
        flush, cuts = self.flush, self.flush.cuts
        *_, admissions, prompt_tokens, max_tokens = zip(*found, strict=True)
        numbers = {name: getattr(cuts, name) for name in ("attempt", "weight_version", "offset", "tokens", "bytes")}
        numbers.update(end=ends, prompt_tokens=prompt_tokens, max_tokens=max_tokens)
        parameters = {
            "run": self.run,
            "writer": writer,
            "position": position,
            "cuts": len(flush),
            "launch": flush.launch,
            "incarnation": flush.incarnation,
            "pack": flush.pack,
            "member": flush.first_member,
            "first_id": flush.id(0),
            "last_id": flush.id(len(flush) - 1),
            "digest": "\n".join(cuts.digest),
            "admission": "\n".join(admissions),
            **self._names,
            **{name: array_literal(values) for name, values in numbers.items()},
        }
        return ((query, parameters) for query in _WRITES)
