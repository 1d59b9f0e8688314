"""Stands between TRL's queue and its micro-batches, to see which samples it packs and which it drops."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from prefix_ledger.integrations.trl.asynchronous.records import Scored, prompt_of
from prefix_ledger.integrations.trl.asynchronous.steps import Place, Progress, Step


@dataclass
class _Waiting:
    place: Place
    sample: Any
    is_fresh: bool = False  # TRL has let it past the check of staleness


class Intake:
    """It has the methods of a queue that TRL uses. TRL counts its groups from the prompt `first`."""

    def __init__(self, source: Any, first: int) -> None:
        self._source, self._first = source, first
        self._requeued: deque[Any] = deque()
        self._announced: deque[Place] = deque()
        self._left: dict[str, set[int]] = {}  # of each rollout that has not ended, the samples not yet taken
        self._waiting: dict[int, _Waiting] = {}  # by the id of a sample's tokens, which TRL passes on as they are
        self._packed: deque[list[list[Place]]] = deque()
        self._without_samples: list[int] = []
        self.tokens: Counter[str] = Counter()
        self.is_protected = True

    def requeue(self, scored: Scored, items: list[Any]) -> None:
        """Puts a group ahead of what the loop sends."""
        self._requeued.extend([scored, *items])

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        while isinstance(item := self._next(block, timeout), Scored):
            self._left |= {name: set(indices) for name, indices in item.samples.items()}
            self._announced.extend((name, index) for name, indices in item.samples.items() for index in indices)
            self.tokens.update(item.tokens)
            self.is_protected = item.is_protected
        if isinstance(item, int):
            self._without_samples.append(self._first + item)
        else:
            self._waiting[id(item.input_ids)] = _Waiting(self._announced.popleft(), item)
        return item

    def _next(self, block: bool, timeout: float | None) -> Any:
        return self._requeued.popleft() if self._requeued else self._source.get(block, timeout)

    def get_nowait(self) -> Any:
        return self.get(False)

    def qsize(self) -> int:
        return int(self._source.qsize()) + len(self._requeued)

    def watch_fresh(self, samples: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        for sample in samples:
            if waiting := self._waiting.get(id(sample["input_ids"])):
                waiting.is_fresh = True
            yield sample

    def watch_packing(self, collate: Callable[[Any], Any], examples: list[Any]) -> Any:
        [rows] = examples
        self._packed.append([[self._waiting.pop(id(each["input_ids"])).place for each in row.samples] for row in rows])
        return collate(examples)

    def _dropped(self, token_budget: int, oldest_version: int) -> list[Place]:
        """TRL does not say what it drops. But it drops any sample that is too long, or too old when its turn comes."""
        return [
            self._waiting.pop(key).place
            for key, each in list(self._waiting.items())
            if len(each.sample.input_ids) > token_budget
            or (each.sample.model_version < oldest_version and not each.is_fresh)
        ]

    def step(self, shape: list[int], progress: Progress, oldest_version: int) -> Step:
        """The step that has just learned. TRL's loader has packed one more micro-batch by then, for the next."""
        token_budget, _, batches = shape
        packed = [self._packed.popleft() for _ in range(batches)]
        learned = [place for batch in packed for row in batch for place in row]
        partly = {name: list(indices) for name, indices in progress.partly.items()}
        without_samples, self._without_samples = self._without_samples, []
        begun = set(without_samples)
        for name, index in learned + self._dropped(token_budget, oldest_version):
            self._left[name].remove(index)
            partly.setdefault(name, []).append(index)
            begun.add(prompt_of(name))
        # A rollout that has no sample stays until its group is begun, since until then the group may be scored again.
        ended = [name for name, left in self._left.items() if not left and prompt_of(name) in begun]
        for name in ended:
            del self._left[name]
            partly.pop(name, None)
        trained = {name for name, _ in learned}
        outcomes = [name for name in ended if name in trained], [name for name in ended if name not in trained]
        return Step(shape, packed, *outcomes, sorted(begun), without_samples, partly)
