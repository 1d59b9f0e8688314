"""The trainer's processes as one job. The first leads it, and each process that generates is one of its workers."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object

from prefix_ledger import Job, Worker, join_job, sketch_weights
from prefix_ledger.errors import UsageError
from prefix_ledger.integrations.trl import saves
from prefix_ledger.layer.output_dir import OutputDir
from prefix_ledger.runtime.syncing import sync

T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    """The arguments of `durable`."""

    run: str | None
    url: str | None = field(repr=False)
    store: str | os.PathLike[str] | None
    fingerprint: Any = field(repr=False)
    forward: bool
    keep_for: float | str | timedelta | None
    required: bool


def from_main(function: Callable[[], T]) -> T:
    """Runs it in the first process, and gives every process its result. The others wait for it."""
    result: T = broadcast_object_list([function() if PartialState().is_main_process else None])[0]
    return result


def from_all(value: T) -> list[T]:
    values: list[T] = gather_object([value])
    return values


def spans_machines() -> bool:
    """By their names, because DeepSpeed's and MPI's launchers do not say how many of the processes are local."""
    return len(set(from_all(socket.gethostname()))) > 1


class Ranks:
    """Every process must call each method at the same point. `job` is the first process's alone."""

    job: Job

    def __init__(self, trainer: Any, options: Options, resume: Any, held: ExitStack) -> None:
        self._trainer, self.options, self._held, args = trainer, options, held, trainer.args
        self.leads: bool = PartialState().is_main_process
        if spans_machines() and not (options.url or os.environ.get("PREFIX_LEDGER_URL")):
            raise UsageError("on several machines, durable needs a url= of a database that all of them can reach")
        self.saved = from_main(lambda: saves.choose(args.output_dir, resume))
        if self.leads:
            where: dict[str, Any] = {"run": options.run, "url": options.url, "store": options.store}
            place = OutputDir(args.output_dir, self.saved, trainer="trl", resume=bool(resume), **where)
            self._place = held.enter_context(place)
        self.name, self.is_of_format_2 = from_main(lambda: (self._place.name, self._place.is_of_format_2))

    def _take_sketch(self) -> None:
        """Only the first process compares weights, but of a sharded model every process must help to sketch them."""
        # DeepSpeed and the older FSDP leave each process a plain part of a parameter, which may be empty.
        named = self._trainer.model.named_parameters()
        parts = {name: getattr(each, "ds_tensor", each) for name, each in named if each.requires_grad}
        self._sketch = sketch_weights({name: part for name, part in parts.items() if part.numel()} or [0.0])

    def open(self, fingerprint: Any, **shards: Any) -> None:
        """The trainer must have loaded its weights."""
        options, limit = self.options, self._trainer.args.save_total_limit or 0
        self._take_sketch()
        if self.leads:
            self.job = self._place.open_job(
                weight_version=self._trainer.state.global_step,
                weights=lambda: self._sketch,
                fingerprint=fingerprint,
                forward=options.forward,
                keep=limit if limit > 0 else None,
                keep_for=options.keep_for,
                required=options.required,
                **shards,
            )
        self.name = from_main(lambda: self.job.run.name)

    def open_with_a_shard_each(self, fingerprint: Any) -> Worker:
        shards = [f"rank-{index}" for index in range(self._trainer.args.world_size)]
        self.open(fingerprint, shard=shards[0], workers=shards[1:])
        invitation = from_main(lambda: self.job.invitation)
        own = shards[self._trainer.args.process_index]
        return self.job if self.leads else self._held.enter_context(join_job(invitation, own))

    def retire(self, trained: list[str], dropped: list[str], step: int) -> None:
        """Call it once the weights of this step have learned from these. Other weights than before end the redo."""
        self._take_sketch()
        every = from_all((trained, dropped))

        def retire() -> None:
            self.job.retire([name for names, _ in every for name in names], weight_version=step)
            self.job.retire([name for _, names in every for name in names], "dropped")

        from_main(retire)

    @contextmanager
    def save(self, folder: Path) -> Iterator[None]:
        """The block writes the checkpoint. It counts only once every process has written its part."""
        self._take_sketch()
        with self.job.save(folder, self._trainer.state.global_step) if self.leads else nullcontext():
            PartialState().wait_for_everyone()
            yield
            PartialState().wait_for_everyone()
            # The job syncs what the first machine has written. Each other one has its own part in its own cache.
            if PartialState().is_local_main_process and not self.leads:
                for path in folder.rglob("*"):
                    sync(path)
            PartialState().wait_for_everyone()
        PartialState().wait_for_everyone()

    def finish(self) -> None:
        PartialState().wait_for_everyone()
        if self.leads:
            self._place.finish(self.job)
