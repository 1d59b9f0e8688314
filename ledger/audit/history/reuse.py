"""What one launch did not have to generate, by the rule of `tokens_reused` in the view `ledger.recoveries`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from prefix_ledger.core.commands import Command


@dataclass(slots=True)
class Piece:
    """The tokens that one cut or seal added, and when they were being generated."""

    position: int
    tokens: int
    began: float
    ended: float
    uses: int = 0  # how many restarts have reused them


@dataclass(slots=True)
class KeptRollout:
    calls: dict[str, list[Piece]]
    complete: bool
    advanced: bool = False
    consumed: set[str] = field(default_factory=set)
    carried_on: set[str] = field(default_factory=set)  # the calls that were consumed before the rollout last advanced

    def see(self, command: Command) -> int:
        """Gives the number of kept tokens that this accepted command discards."""
        op = command["op"]
        discarded: Iterable[str] = ()
        if op == "consume":
            self.consumed.add(command["call"])
        elif op == "begin":
            discarded = [command["call"]]
        elif op in ("supersede", "withdraw"):
            return self.supersede(() if command.get("carry") else list(self.calls))
        else:
            self.advanced = True
            self.carried_on |= self.consumed
            if op == "complete":
                self.complete, discarded = True, self.calls.keys() - command["calls"]
        return self._discard(discarded)

    def supersede(self, losing: Iterable[str]) -> int:
        """Gives the number of kept tokens in the calls that it loses."""
        self.complete = False
        return self._discard(losing)

    def _discard(self, calls: Iterable[str]) -> int:
        return sum(piece.tokens for call in calls for piece in self.calls.pop(call, ()))

    def reused(self) -> Iterator[Piece]:
        for call, pieces in self.calls.items():
            if call in self.carried_on or (self.complete and self.advanced):
                yield from (piece for piece in pieces if piece.tokens)


def seconds_generating(pieces: Iterable[Piece]) -> float:
    """Calls run side by side, so a moment counts once however many were being generated."""
    total = reached = 0.0
    for began, ended in sorted((piece.began, piece.ended) for piece in pieces):
        total += max(0.0, ended - max(began, reached))
        reached = max(reached, ended)
    return total
