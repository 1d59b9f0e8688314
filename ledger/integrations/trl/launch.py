"""One launch of the run, as each of the trainer's processes sees it. Each is a shard, and the first also leads."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object

from prefix_ledger import Ledger, Run, Shard
from prefix_ledger.errors import CheckpointUnavailable, UsageError
from prefix_ledger.integrations.housekeeping import collecting, run_name_for

T = TypeVar("T")

_log = logging.getLogger("prefix_ledger")


class Weights(NamedTuple):
    step: int
    label: str


@dataclass(frozen=True)
class Destination:
    run: str | None
    url: str | None = field(repr=False)
    store: str | os.PathLike[str] | None

    def run_name(self, output_dir: str) -> str:
        return run_name_for(output_dir, "trl") if self.run is None else self.run


def from_main(function: Callable[[], T]) -> T:
    """Runs it in the first process, and gives every process its result."""
    result: T = broadcast_object_list([function() if PartialState().is_main_process else None])[0]
    return result


def from_all(value: T) -> list[T]:
    values: list[T] = gather_object([value])
    return values


def _barrier() -> None:
    PartialState().wait_for_everyone()


class Launch:
    """Every process must call each method at the same point."""

    def __init__(self, run: Run, shard: Shard, fingerprint: dict[str, Any]) -> None:
        self.run, self.shard, self.fingerprint = run, shard, fingerprint
        self._leads: bool = PartialState().is_main_process

    @contextmanager
    def checkpoint(self, weights: Weights) -> Iterator[None]:
        """The block makes the weights loadable. If the commit is all that a kill prevents, the next launch makes it."""
        checkpoint = self.run.prepare(weights.step, label=weights.label) if self._leads else None
        self.shard.contribute(from_main(lambda: checkpoint.number if checkpoint else 0))
        _barrier()
        yield
        if checkpoint:
            checkpoint.commit()
        _barrier()

    def retire(self, names: list[str]) -> None:
        batch = [name for part in from_all(names) for name in part]
        if self._leads:
            self.run.retire(batch)

    def end_redo(self, reason: str) -> None:
        """What is still live belongs to this batch or a later one, since each batch is retired before the next."""
        if self._leads:
            live = self.run.live()
            _log.warning("run %s: %s, so the %d rollouts from here on start again", self.run.name, reason, len(live))
            self.run.supersede(live, carry=False, reason=reason)
        _barrier()

    def finish(self) -> None:
        self.shard.close()
        _barrier()
        if self._leads:
            self.run.finish()


@contextmanager
def open_launch(args: Any, to: Destination, weights: Weights, fingerprint: dict[str, Any]) -> Iterator[Launch]:
    state = PartialState()
    spans_hosts = int(os.environ.get("LOCAL_WORLD_SIZE", state.num_processes)) < state.num_processes
    if spans_hosts and not (to.store and (to.url or os.environ.get("PREFIX_LEDGER_URL"))):
        raise UsageError("on several machines, durable needs a url= and a store= that all of them can reach")
    shards = [f"rank-{index}" for index in range(state.num_processes)]
    with ExitStack() as stack:
        ledger = stack.enter_context(Ledger.connect(to.url))

        def start() -> tuple[str, int, bool]:
            name = to.run_name(args.output_dir)
            keep = args.save_total_limit if (args.save_total_limit or 0) > 0 else None
            options: dict[str, Any] = {"keep": keep, "redo": True, "fingerprint": fingerprint}
            try:
                run = ledger.start_or_restore(name, shards, to.store, label=weights.label, **options)
            except CheckpointUnavailable:
                _log.warning("run %s holds no checkpoint %s, so nothing stored is reused", name, weights.label)
                run = ledger.start_or_restore(name, shards, to.store, from_scratch=True, **options)
                return name, run.launch, False
            return name, run.launch, True

        name, number, is_labelled = from_main(start)
        shard = ledger.join(name, shards[state.process_index], launch=number, flush_seconds="auto")
        launch = Launch(ledger.attach(name), shard, fingerprint)
        if not is_labelled:
            with launch.checkpoint(weights):
                pass
        if state.is_main_process:
            stack.enter_context(collecting(to.url, name))
        yield launch
