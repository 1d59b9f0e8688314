"""A job's part in a process that generates: one shard, the episodes on it, and carrying on in an outage."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, Self, TypeVar
from weakref import finalize, ref

from prefix_ledger.client import arguments
from prefix_ledger.client.in_memory import Memory
from prefix_ledger.client.ledger import AsyncLedger, BaseLedger, Ledger, open_link
from prefix_ledger.client.protection import OptionalProtection, Protection, retry_for
from prefix_ledger.client.rollout import AsyncRollout, BaseRollout, Rollout
from prefix_ledger.client.run import AsyncRun, BaseRun, Run
from prefix_ledger.client.shard import AsyncShard, BaseShard, Shard
from prefix_ledger.client.sync_async import OutOfTime, Steps, awaitable, blocking, leaving, offload, sleep, within
from prefix_ledger.core import errors
from prefix_ledger.layer.episode import OF_THE_ENGINE, AsyncEpisode, BaseEpisode, Episode
from prefix_ledger.layer.gate import Gate

T = TypeVar("T")
D = TypeVar("D")
RunT = TypeVar("RunT", bound=BaseRun[Any])
ShardT = TypeVar("ShardT", bound=BaseShard[Any, Any])
RolloutT = TypeVar("RolloutT", bound=BaseRollout[Any])
EpisodeT = TypeVar("EpisodeT", bound=BaseEpisode[Any, Any])
Meta = Mapping[str, Any]
Batches = Literal["ordered", "timed"]

_PAUSE_SECONDS = 0.1
_SENT_AT_ONCE = 4096
# The last if another process has ended the redo, and the stored tokens with it.
_TO_PLAY_AGAIN = (errors.Departed, errors.RolloutComplete, errors.StaleAttempt)


@dataclass(frozen=True)
class Invitation:
    """What another process needs to join a job. It has the database's password if the `url` had it.

    `batches` says how the trainer forms them, or is None if no weights learn from the rollouts.
    """

    run: str
    launch: int
    url: str | None = field(default=None, repr=False)
    required: bool = False
    batches: Batches | None = None
    weight_version: int = 0
    flush_seconds: float | Literal["auto"] = "auto"
    poll_seconds: float = 0.5


class BaseWorker(Generic[RunT, ShardT, RolloutT, EpisodeT]):
    """`run` and `shard` are the handles that it stands on, for whatever it does not offer itself."""

    _ledger_type: type[BaseLedger[RunT, ShardT]]
    _episode_type: type[EpisodeT]

    def __init__(
        self, ledger: BaseLedger[RunT, ShardT], run: RunT, shard: ShardT | None, invitation: Invitation
    ) -> None:
        self._ledger, self.run, self._shard, self.invitation = ledger, run, shard, invitation
        self._version: int | Callable[[], int] = invitation.weight_version
        self._gate: Gate | None = None
        self._failure: errors.LedgerError | None = None
        self._quick_rewards: set[object] = set()  # those that need no identity, since they are called again anyway
        self._unsent: list[Mapping[str, Any]] = []
        writer = None if shard is None else shard._writer
        self._protection = Protection() if invitation.required else OptionalProtection(run._link, writer)
        finalize(self if shard is None else shard, self._protection.stop).atexit = False

    def _take_charge_of(self, shard: ShardT) -> Steps[None]:
        """Comes once the shard has the learner that it will keep."""
        writer, batches, this = shard._writer, self.invitation.batches, ref(self)
        shard._checks_the_redo, writer.is_of_a_job = batches is not None, True
        shard._memory = Memory(writer, self._protection, shard._learner if batches else None)
        if batches == "timed" and writer.went_forward:

            def version() -> int:
                return worker.weight_version if (worker := this()) else 0

            self._gate = yield from offload(Gate, writer, shard._learner, self._protection, version)

    @classmethod
    def _join(cls, invitation: Invitation, shard: str) -> Steps[Self]:
        """Becomes that shard of the job, and from then on takes part in its checkpoints by itself."""
        arguments.require("invitation", invitation, Invitation, "a job's invitation")
        link = yield from offload(open_link, invitation.url, retry_for(invitation.required), invitation.poll_seconds)
        ledger, name = cls._ledger_type(link), invitation.run
        try:
            joined = yield from ledger._join(
                name, shard, launch=invitation.launch, flush_seconds=invitation.flush_seconds
            )
            run = yield from ledger._attach(name)
            yield from offload(joined._writer.run.require_current)  # or `run` could be a handle on a later launch
            joined._learner.follows, run._learner = True, joined._learner
            worker = cls(ledger, run, joined, invitation)
            yield from worker._take_charge_of(joined)
            joined.watch()
        except BaseException:
            yield from ledger._close()
            raise
        return worker

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.run.name!r}, launch={self.run.launch})"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a job stays in the process that opened it. Its `run` and `invitation` can be pickled")

    @property
    def shard(self) -> ShardT:
        if self._shard is None:
            raise errors.UsageError("this process was opened with shard=None, so only the job's workers generate")
        return self._shard

    @property
    def went_forward(self) -> bool:
        """Whether this launch kept the work since the checkpoint."""
        return self.run.went_forward

    @property
    def weight_version(self) -> int:
        """That of the weights which generate here now. Set it when they change, or to a function that gives it."""
        return self._version() if callable(self._version) else self._version

    @weight_version.setter
    def weight_version(self, version: int | Callable[[], int]) -> None:
        self._version = version

    @property
    def protected(self) -> bool:
        """False while a crash would lose what this process does now, because the database or the store is away."""
        return self._protection.is_up_to_date

    def keep_complete_rollouts(self, keeps: bool) -> None:
        """Whether the ledger keeps a complete rollout that an outage had made again. Not if weights learn from it."""
        self.shard._memory.forgets_complete = not keeps

    def raise_failure(self) -> None:
        """Raises the first error of the ledger that ended an episode here, which a trainer may have swallowed."""
        if self._failure is not None:
            raise self._failure

    def _raise_unless_a_mistake(self) -> None:
        """A wrong argument, such as a prompt that leaves no room, costs only its own rollout."""
        if not isinstance(self._failure, errors.UsageError):
            self.raise_failure()

    def _rollout(self, name: str, meta: Meta | None = None) -> Steps[RolloutT]:
        """The rollout of this name, whether new, half done or done. `meta` is recorded if it is new."""
        arguments.require("name", name, str, "text")
        return (yield from self._rollouts({name: meta}))[0]

    def _rollouts(self, names: Iterable[str] | Mapping[str, Meta | None]) -> Steps[list[RolloutT]]:
        """`rollout` for many names. A mapping gives each its `meta`. Those of another shard are moved to this one."""
        arguments.require("names", names, Iterable, "a list or a mapping")
        asked = names if isinstance(names, Mapping) else arguments.names(names)
        with suppress(errors.RolloutExists):
            return (yield from self.shard._rollouts(asked))
        yield from self._protection.succeeds(self._move_here(list(asked)))
        return (yield from self.shard._rollouts(asked))

    def _move_here(self, names: list[str]) -> Steps[None]:
        link, here = self.run._link, self.shard.name
        while True:
            rows, _ = yield from offload(link.queries.rollouts_and_calls, names)
            moves = {row.rollout: here for row in rows if row.shard != here}
            with suppress(errors.CheckpointOpen):
                yield from link.send("reshard", shards=self.run.shards, moves=moves)
                return
            yield from sleep(_PAUSE_SECONDS)

    def _episodes(self, names: Iterable[str]) -> Steps[list[EpisodeT]]:
        """An episode on each of these rollouts, for a trainer that takes a whole batch through its turns together."""
        self._raise_unless_a_mistake()
        return [self._episode_type(rollout, self) for rollout in (yield from self._rollouts(names))]

    def _play(self, name: str, agent: Callable[[EpisodeT], Any]) -> Steps[Any]:
        """Runs the agent on an episode of this rollout, completes the rollout, and gives what the agent returned.

        An agent that does not go the way that is stored is run again from nothing. In an asynchronous trainer's redo,
        this waits until it is the rollout's turn. It raises `RolloutRetired` if the trainer has dropped the rollout.
        """
        self._raise_unless_a_mistake()
        try:
            if self._gate:
                yield from self._gate.await_turn(name)
            try:
                return (yield from self._play_once(name, agent))
            except _TO_PLAY_AGAIN:
                self.shard._memory.let_go([name])
                reason = "its agent did not go the same way again"
                yield from self._protection.succeeds(self.run._supersede(name, carry=False, reason=reason))
            return (yield from self._play_once(name, agent))
        except (errors.RolloutRetired, *OF_THE_ENGINE):
            raise
        except errors.LedgerError as error:
            if self._failure is None or isinstance(self._failure, errors.UsageError):
                self._failure = error
            raise
        finally:
            self.shard._memory.let_go([name])

    def _play_once(self, name: str, agent: Callable[[EpisodeT], Any]) -> Steps[Any]:
        rollout, gate = (yield from self._rollout(name)), self._gate
        replayed_at = gate.version_to_replay(name) if gate and rollout.done else None
        if gate and replayed_at is None and gate.is_ahead(name):
            yield from gate.await_weights(name)
            rollout = yield from self._rollout(name)  # the redo may have ended meanwhile, and the attempt with it
        episode = self._episode_type(rollout, self, replayed_at)
        try:
            result = agent(episode)
            result = (yield result) if inspect.isawaitable(result) else result
        except Exception:
            with episode.guarded():  # the ledger's error comes first, whatever the agent has made of it
                raise
        yield from episode._complete()
        return result

    def _was_dropped(self, name: str) -> Steps[bool]:
        """Whether the trainer dropped this rollout before the crash, and has yet to drop it again in its redo."""
        arguments.require("name", name, str, "text")
        return (yield from self._protection.attempt(self.run._learner.was_dropped(name), False))

    def _apply(self, commands: Iterable[Mapping[str, Any]]) -> Steps[list[dict[str, Any]]]:
        """Sends commands of the protocol on this launch's rollouts. In an outage they go later, and get no answers."""
        listed = [{"run": self.run.name, "launch": self.run.launch, **command} for command in commands]
        protection = self._protection
        if not listed:
            return []
        self.shard._memory.let_go(each["rollout"] for each in listed if each["op"] == "retire")
        answers = (yield from protection.attempt(self._ledger._apply(listed), [])) if protection.is_up_to_date else []
        if not answers:
            self._unsent += listed
            protection.catch_up_with(self._send_unsent)
        return answers

    def _send_unsent(self) -> Steps[None]:
        """Most are for rollouts that were only ever in memory, and a refusal for each would fill the log."""
        while commands := self._unsent[:_SENT_AT_ONCE]:
            rows = yield from offload(self.run._link.redo_queries.contents, {each["rollout"] for each in commands})
            known = {row.rollout for row in rows} | {each["rollout"] for each in commands if each["op"] == "admit"}
            yield from self._ledger._apply([each for each in commands if each["rollout"] in known])
            del self._unsent[: len(commands)]

    def _flush(self) -> Steps[None]:
        """Cuts every running call now, and returns once that is durable."""
        yield from self.shard._flush()

    def _close(self) -> Steps[None]:
        """Flushes, and lets go of threads and connections."""
        seconds = self._protection.seconds_to_close()
        self._protection.stop()
        with suppress(OutOfTime):
            yield from within(seconds, self._ledger._close())


_Sync = BaseWorker[Run, Shard, Rollout, Episode]
_Async = BaseWorker[AsyncRun, AsyncShard, AsyncRollout, AsyncEpisode]


class Worker(BaseWorker[Run, Shard, Rollout, Episode]):
    _ledger_type, _episode_type = Ledger, Episode
    rollout = blocking(_Sync._rollout)
    rollouts = blocking(_Sync._rollouts)
    episodes = blocking(_Sync._episodes)
    play = blocking(_Sync._play)
    was_dropped = blocking(_Sync._was_dropped)
    apply = blocking(_Sync._apply)
    flush = blocking(_Sync._flush)

    def attempt(self, function: Callable[[], T], instead: D) -> T | D:
        """For a use of `run` that the job can do without. A job that carries on in an outage gets `instead`."""
        result: T | D = blocking(self._protection.attempt)(offload(function), instead)
        return result

    def close(self) -> None:
        blocking(self._close)()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        blocking(leaving)(exception[0], self._close())


class AsyncWorker(BaseWorker[AsyncRun, AsyncShard, AsyncRollout, AsyncEpisode]):
    _ledger_type, _episode_type = AsyncLedger, AsyncEpisode
    rollout = awaitable(_Async._rollout)
    rollouts = awaitable(_Async._rollouts)
    episodes = awaitable(_Async._episodes)
    play = awaitable(_Async._play)
    was_dropped = awaitable(_Async._was_dropped)
    apply = awaitable(_Async._apply)
    flush = awaitable(_Async._flush)

    async def attempt(self, function: Callable[[], Awaitable[T]], instead: D) -> T | D:
        """As `Worker.attempt`, for a function that gives something to await."""

        def steps() -> Steps[T]:
            result: T = yield function()
            return result

        result: T | D = await awaitable(self._protection.attempt)(steps(), instead)
        return result

    async def close(self) -> None:
        await awaitable(self._close)()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await awaitable(leaving)(exception[0], self._close())
