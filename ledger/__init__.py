"""A custody ledger that lets half-finished rollouts survive a crash.

The names here and in `prefix_ledger.errors` are the client's public surface. They load on first use, so that the
command line starts quickly.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from prefix_ledger import errors
from prefix_ledger.errors import LedgerError

if TYPE_CHECKING:
    from prefix_ledger.client.call import AsyncCall, Call
    from prefix_ledger.client.checkpoint import AsyncCheckpoint, Checkpoint
    from prefix_ledger.client.ledger import AsyncLedger, Ledger
    from prefix_ledger.client.results import CallResult, CheckpointStatus, Contribution, Kept, Trajectory
    from prefix_ledger.client.rollout import AsyncRollout, CallRequest, Rollout
    from prefix_ledger.client.run import AsyncRun, Run
    from prefix_ledger.client.shard import AsyncShard, Shard
    from prefix_ledger.client.sketch import sketch_weights
    from prefix_ledger.core.commands import Outcome
    from prefix_ledger.core.resume import Ending
    from prefix_ledger.layer.episode import AsyncEpisode, Episode, RemoteReward
    from prefix_ledger.layer.job import AsyncJob, Job
    from prefix_ledger.layer.opening import join_async_job, join_job, open_async_job, open_job
    from prefix_ledger.layer.output_dir import OutputDir
    from prefix_ledger.layer.saves import Save, newest_save, read_save
    from prefix_ledger.layer.worker import AsyncWorker, Invitation, Worker
    from prefix_ledger.runtime.retry import Retry
    from prefix_ledger.stores.payload import Span

__all__ = [
    "AsyncCall",
    "AsyncCheckpoint",
    "AsyncEpisode",
    "AsyncJob",
    "AsyncLedger",
    "AsyncRollout",
    "AsyncRun",
    "AsyncShard",
    "AsyncWorker",
    "Call",
    "CallRequest",
    "CallResult",
    "Checkpoint",
    "CheckpointStatus",
    "Contribution",
    "Ending",
    "Episode",
    "Invitation",
    "Job",
    "Kept",
    "Ledger",
    "LedgerError",
    "Outcome",
    "OutputDir",
    "RemoteReward",
    "Retry",
    "Rollout",
    "Run",
    "Save",
    "Shard",
    "Span",
    "Trajectory",
    "Worker",
    "errors",
    "join_async_job",
    "join_job",
    "newest_save",
    "open_async_job",
    "open_job",
    "read_save",
    "sketch_weights",
]

_HOMES = (
    *(f"client.{name}" for name in ("ledger", "run", "checkpoint", "shard", "rollout", "call", "results", "sketch")),
    *(f"layer.{name}" for name in ("saves", "episode", "worker", "job", "opening", "output_dir")),
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in _HOMES:
            if (found := getattr(import_module(f"{__name__}.{home}"), name, None)) is not None:
                globals()[name] = found
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
