"""One launch of the run, as each of the trainer's processes sees it. Each is a shard, and the first also leads."""

from __future__ import annotations

import logging
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, TypeVar

from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object

from prefix_ledger import Ledger, Run, Shard, sketch_weights
from prefix_ledger.errors import CheckpointUnavailable, UsageError, WrongWeights
from prefix_ledger.gc.background import collecting
from prefix_ledger.integrations.housekeeping import run_name_for

T = TypeVar("T")

ASIDE = ".rewards"  # ends the name of a rollout that only holds slow rewards, and that no step learns from

_log = logging.getLogger("prefix_ledger")


class Weights(NamedTuple):
    step: int
    label: str


@dataclass(frozen=True)
class Destination:
    run: str | None
    url: str | None = field(repr=False)
    store: str | os.PathLike[str] | None
    forward: bool = True
    keep_for: float | str | timedelta | None = None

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


class _Sketch:
    """Only the first process compares weights, but of a sharded model every process must help to sketch them."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.update()

    def update(self) -> None:
        # DeepSpeed and the older FSDP leave each process a plain part of a parameter, which may be empty.
        parts = {n: getattr(p, "ds_tensor", p) for n, p in self._model.named_parameters() if p.requires_grad}
        self._latest = sketch_weights({name: part for name, part in parts.items() if part.numel()} or [0.0])

    def __call__(self) -> Any:
        return self._latest


class Launch:
    """Every process must call each method at the same point."""

    def __init__(self, run: Run, shard: Shard, sketch: _Sketch) -> None:
        self.run, self.shard, self._sketch = run, shard, sketch
        self._leads: bool = PartialState().is_main_process

    @contextmanager
    def checkpoint(self, weights: Weights) -> Iterator[None]:
        """The block makes the weights loadable. If the commit is all that a kill prevents, the next launch makes it."""
        self._sketch.update()
        checkpoint = self.run.prepare(weights.step, label=weights.label) if self._leads else None
        self.shard.contribute(from_main(lambda: checkpoint.number if checkpoint else 0))
        _barrier()
        yield
        if checkpoint:
            checkpoint.commit()
        _barrier()

    def retire(self, names: list[str]) -> None:
        """Call it once the weights have learned from these. If they have come out otherwise, it ends the redo."""
        self._sketch.update()
        every = [name for part in from_all(names) for name in part]
        if self._leads and every:
            self.run.retire([name for name in every if not name.endswith(ASIDE)])
            self.run.retire([name for name in every if name.endswith(ASIDE)], "dropped")
        _barrier()

    def live_among(self, names: list[str]) -> list[str]:
        live = set(self.run.live()) if names else set()
        return [name for name in names if name in live]

    def claim(self, names: list[str]) -> None:
        """Moves stored rollouts to the processes that have their rows now, as after a change in their number."""
        homes = {name: f"rank-{index}" for index, part in enumerate(from_all(names)) for name in part}
        if self._leads:
            self.run.reshard(self.run.shards, {name: homes[name] for name in self.run.live() if name in homes})
        _barrier()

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


def _restored(start: Callable[..., Run], name: str, label: str, forward: bool) -> Run:
    """Weights that TRL would resume from are never refused."""
    try:
        return start(label=label, forward=forward)
    except WrongWeights:
        _log.warning("run %s: the loaded weights are not those that %s saved. Did all tensors load?", name, label)
        return start(label=label, forward=False)
    except CheckpointUnavailable:
        _log.warning("run %s holds no checkpoint %s, so nothing stored is reused", name, label)
        return start(from_scratch=True)


@contextmanager
def open_launch(trainer: Any, to: Destination, weights: Weights, fingerprint: dict[str, Any]) -> Iterator[Launch]:
    """The trainer must have loaded its weights."""
    state, args, sketch = PartialState(), trainer.args, _Sketch(trainer.model)
    if len(set(from_all(socket.gethostname()))) > 1 and not (
        to.store and (to.url or os.environ.get("PREFIX_LEDGER_URL"))
    ):
        raise UsageError("on several machines, durable needs a url= and a store= that all of them can reach")
    shards = [f"rank-{index}" for index in range(state.num_processes)]
    with ExitStack() as stack:
        ledger = stack.enter_context(Ledger.connect(to.url))

        name = to.run_name(args.output_dir)
        keep = args.save_total_limit if (args.save_total_limit or 0) > 0 else None
        start = partial(
            ledger.start_or_restore,
            name,
            shards,
            to.store,
            keep=keep,
            keep_for=to.keep_for,
            redo=True,
            fingerprint=fingerprint,
            weights=sketch,
        )
        run = _restored(start, name, weights.label, to.forward) if state.is_main_process else None
        number, is_labelled = from_main(lambda: (run.launch, run.restored is not None) if run else (0, False))
        shard = ledger.join(name, shards[state.process_index], launch=number, flush_seconds="auto")
        launch = Launch(run or ledger.attach(name), shard, sketch)
        if not is_labelled:
            with launch.checkpoint(weights):
                pass
        if state.is_main_process:
            stack.enter_context(collecting(to.url, name))
        yield launch
