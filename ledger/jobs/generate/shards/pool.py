"""The seam between a job and wherever its shards run. All that crosses it can be pickled."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from prefix_ledger.errors import LedgerError
from prefix_ledger.jobs.generate.settings import Job


@dataclass(frozen=True, repr=False)
class Task:
    """What a rollout asks. It travels this way because the ledger holds no token.

    `settings` are the row's own. With `skipped`, which is the cause, nothing is generated.
    """

    place: int
    prompt: list[int]
    settings: Mapping[str, Any] | None = None
    skipped: str | None = None


Work = dict[str, Task]


@dataclass(frozen=True)
class Orders:
    """All that one shard needs, but for the database."""

    job: Job
    run: str
    launch: int
    shard: str
    model_identity: str
    first_release: bool = False
    witness: str = ""


@dataclass(frozen=True)
class Ready:
    """The shard has joined and loaded its model. It is sent the work that it had, so each life must begin with this."""

    capacity: int


@dataclass(frozen=True)
class Advanced:
    tokens: int
    completed: list[str]


@dataclass(frozen=True)
class Waiting:
    """The server does not answer, and is being tried again."""

    cause: str


@dataclass(frozen=True)
class Failed:
    """Starting the shard again would not help. With `draining`, it waits to contribute to a last checkpoint."""

    error: LedgerError
    draining: bool = False


@dataclass(frozen=True)
class Ended:
    """The shard's life is over, and its pool has nothing more to say of it."""

    how: str


News = Ready | Advanced | Waiting | Failed | Ended


class ShardPool(ABC):
    """Runs `worker.work` for each shard. The job decides when to start one again. Only `news` may wait for a shard."""

    @abstractmethod
    def start(self, orders: Orders) -> None: ...

    @abstractmethod
    def send(self, shard: str, work: Work) -> None:
        """Work for a shard that has died is dropped."""

    @abstractmethod
    def news(self, timeout: float) -> list[tuple[str, News]]:
        """What each shard has said since the last call, in order. It waits up to `timeout` seconds for the first."""

    @abstractmethod
    def kill(self, shard: str) -> None:
        """Ends a shard that does not answer. `Ended` follows."""

    @abstractmethod
    def close(self) -> None:
        """Ends every shard at once. They must also end by themselves if this process is killed."""
