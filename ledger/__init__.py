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
    from prefix_ledger.client.job import AsyncJob, Job, open_async_job, open_job
    from prefix_ledger.client.ledger import AsyncLedger, Ledger
    from prefix_ledger.client.results import CallResult, CheckpointStatus, Contribution, Kept, Trajectory
    from prefix_ledger.client.rollout import AsyncRollout, CallRequest, Rollout
    from prefix_ledger.client.run import AsyncRun, Run
    from prefix_ledger.client.shard import AsyncShard, Shard
    from prefix_ledger.client.sketch import sketch_weights
    from prefix_ledger.core.commands import Outcome
    from prefix_ledger.core.resume import Ending
    from prefix_ledger.runtime.retry import Retry
    from prefix_ledger.stores.payload import Span

__all__ = [
    "AsyncCall",
    "AsyncCheckpoint",
    "AsyncJob",
    "AsyncLedger",
    "AsyncRollout",
    "AsyncRun",
    "AsyncShard",
    "Call",
    "CallRequest",
    "CallResult",
    "Checkpoint",
    "CheckpointStatus",
    "Contribution",
    "Ending",
    "Job",
    "Kept",
    "Ledger",
    "LedgerError",
    "Outcome",
    "Retry",
    "Rollout",
    "Run",
    "Shard",
    "Span",
    "Trajectory",
    "errors",
    "open_async_job",
    "open_job",
    "sketch_weights",
]

_HOMES = ("ledger", "run", "checkpoint", "shard", "rollout", "call", "results", "job", "sketch")


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in _HOMES:
            if (found := getattr(import_module(f"{__name__}.client.{home}"), name, None)) is not None:
                globals()[name] = found
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
