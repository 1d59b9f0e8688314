"""What a job has to work with on the shard's thread: the shard's state, its commands and its uploads."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

from prefix_ledger.client.link import RunLink
from prefix_ledger.client.worker.poller import Poller
from prefix_ledger.client.worker.state import CallState, RolloutState, WorkerState
from prefix_ledger.client.worker.uploads import Upload, upload
from prefix_ledger.core import errors
from prefix_ledger.core.commands import Answer, Command
from prefix_ledger.postgres.write.flush import Cuts, Flush
from prefix_ledger.runtime.threads import Future, in_background
from prefix_ledger.stores.pack import PackKind, Writer, member_keys

T = TypeVar("T")

# Work that needs the store yields the future that it waits for. Other jobs run meanwhile, and may change the state.
Task = Generator[Future[Any], None, T]
Settle = Callable[[list[Answer]], None]

_log = logging.getLogger("prefix_ledger")
_ATTEMPT_IS_OVER = (errors.StaleAttempt, errors.RolloutRetired, errors.UnknownRollout, errors.RolloutComplete)
_MOST_WAITING_BEGINS = 256  # more are worth a transaction of their own, and would slow a flush that is in a hurry
_BEGINS_WAIT_SECONDS = 1.0  # after that a timed flush sends them, even if it has nothing to cut
_MOST_UNCONFIRMED = 1024  # of a longer outage, the collector finds the older ones once this process is over


class Sender:
    def __init__(self, run: RunLink, identity: Writer, poller: Poller) -> None:
        self.run, self.identity, self.poller = run, identity, poller
        self.state = WorkerState()
        self._unanswered: deque[tuple[Sequence[Command | Flush], Settle]] = deque()
        self._waiting_begins: dict[CallState, Command] = {}
        self._begins_wait_since = 0.0
        self._unused_keys: list[str] = []
        self._unconfirmed: deque[tuple[str, int]] = deque(maxlen=_MOST_UNCONFIRMED)
        self._abandoned: list[Future[Upload]] = []
        self._must_poll = False
        self._warned: dict[str, object] = {}

    @property
    def has_loose_ends(self) -> bool:
        return bool(self._unanswered or self._unused_keys or self._unconfirmed or self._abandoned)

    def warn_once(self, kind: str, message: str) -> None:
        """Any thread may call this."""
        mine = object()
        if self._warned.setdefault(kind, mine) is mine:
            _log.warning("%s. Shard %s warns of this only once", message, self.identity.shard)

    def command(self, op: str, rollout: RolloutState, **fields: Any) -> Command:
        return {
            "op": op,
            "run": self.run.exact_name,
            "launch": self.run.launch,
            "incarnation": self.identity.incarnation,
            "rollout": rollout.name,
            "attempt": rollout.attempt,
            **fields,
        }

    def flush(self, first_key: str, cuts: Cuts) -> Flush:
        pack, _, member = first_key.rpartition("#")
        return Flush(self.run.exact_name, self.run.launch, self.identity.incarnation, pack, int(member), cuts)

    def begin(self, call: CallState, restart: str | None) -> Command:
        terms = call.terms
        asked = {"admission": terms.admission, "prompt_tokens": terms.prompt_tokens, "max_tokens": terms.max_tokens}
        meta = terms.fingerprints() | ({"unversioned": True} if call.unversioned else {})
        return self.command("begin", call.rollout, call=call.name, **asked, restart=restart, meta=meta)

    def consume(self, call: CallState, weight_version: int) -> Command:
        asked = {"admission": call.terms.admission, "prompt_tokens": call.terms.prompt_tokens}
        return self.command("consume", call.rollout, call=call.name, **asked, weight_version=weight_version)

    def begin_later(self, calls: Sequence[CallState]) -> bool:
        """Lets the `begin`s of new calls go out ahead of the shard's next commands. False if too many would wait.

        A call has nothing to lose before its first cut or seal, and whatever refuses its `begin` would refuse those.
        """
        if len(self._waiting_begins) + len(calls) > _MOST_WAITING_BEGINS:
            return False
        if not self._waiting_begins:
            self._begins_wait_since = time.monotonic()
        for call in calls:
            command = self._waiting_begins[call] = self.begin(call, None)
            if not call.unversioned:  # its place in the log will not show under which weights it began
                command["meta"]["weight_version"] = call.weight_version
        return True

    @property
    def has_begins_overdue(self) -> bool:
        return bool(self._waiting_begins) and time.monotonic() > self._begins_wait_since + _BEGINS_WAIT_SECONDS

    def send_begins(self) -> None:
        self._queue([], lambda _: None)
        self.resend()

    def send(self, commands: Sequence[Command | Flush], settle: Settle) -> None:
        """`settle` gets the answers: now, or else from the `resend` that first gets through."""
        if commands:
            self._queue(commands, settle)
            self.resend()

    def send_next(self, commands: Sequence[Command | Flush], settle: Settle) -> None:
        """For a `settle` whose answers call for more commands, ahead of any other work."""
        if commands:
            self._queue(commands, settle)

    def _queue(self, commands: Sequence[Command | Flush], settle: Settle) -> None:
        begins = {call: begin for call, begin in self._waiting_begins.items() if call in self.state.running}
        self._waiting_begins, group, batcher = {}, [*begins.values(), *commands], self.run.link.batcher

        def settle_all(answers: list[Answer]) -> None:
            for call, answer in zip(begins, answers, strict=False):
                if not answer["ok"]:
                    self.refused(answer, call.rollout)
                    self.state.drop(call)
            settle(answers[len(begins) :])

        for command in group:
            if isinstance(command, Flush):
                command.id_name = batcher.new_id_name()
            else:
                command["id"] = batcher.new_id()
        if group:
            self._unanswered.append((group, settle_all))

    def resend(self) -> None:
        """Comes before any other work, so that nothing is built on a command whose fate is unknown."""
        while self._unanswered:
            commands, settle = self._unanswered[0]
            answers = self.run.link.batcher.submit(commands).result()
            self._unanswered.popleft()
            settle(answers)
        if self._must_poll:
            self.poller.poll()
            self._must_poll = False
        self.poller.require_usable()

    def refused(self, answer: Answer, rollout: RolloutState | None = None, key: str | None = None) -> errors.Refusal:
        """Draws what follows from a refusal, and returns it."""
        refusal = errors.refusal_from(answer)
        if key is not None:
            self.discard(key)
        if isinstance(refusal, errors.Fenced):
            self.poller.stop(refusal)
        elif rollout is not None and isinstance(refusal, _ATTEMPT_IS_OVER):
            self.state.end(rollout, refusal)
        # A process that another has replaced hears `stale_attempt` first.
        self._must_poll |= isinstance(refusal, errors.StaleAttempt | errors.CheckpointDue)
        return refusal

    def upload(self, kind: PackKind, *groups: Iterable[bytes]) -> Task[Upload]:
        """Another thread goes through the groups, which share no pack.

        Each key must then be named in a command, or discarded.
        """
        return (yield from self.await_upload(self.start_upload(kind, *groups)))

    def start_upload(self, kind: PackKind, *groups: Iterable[bytes]) -> Future[Upload]:
        """It must then be awaited or abandoned."""
        return in_background(partial(upload, self.run, self.identity, kind, groups))

    def await_upload(self, uploading: Future[Upload]) -> Task[Upload]:
        failure: Exception | None = None
        try:
            yield uploading
        except Exception as error:  # the upload is over, and the shard cannot go on with it
            failure = error
        done = self._outcome(uploading)
        if failure is not None:
            self.discard(*done.keys)
            raise failure
        return done

    def abandon(self, uploading: Future[Upload]) -> None:
        """Its keys are discarded once it is over."""
        self._abandoned.append(uploading)

    def _outcome(self, uploading: Future[Upload]) -> Upload:
        done = uploading.result()
        if done.unconfirmed:
            self._unconfirmed.append(done.unconfirmed)
        return done

    def discard(self, *keys: str) -> None:
        self._unused_keys += keys

    def condemn_unused(self) -> None:
        """No command names these payloads, and the collector leaves a live writer's alone."""
        for uploading in [each for each in self._abandoned if each.done()]:
            self._abandoned.remove(uploading)
            self.discard(*self._outcome(uploading).keys)
        keys, self._unused_keys = self._unused_keys, []
        if keys:
            self.send([{"op": "condemn", "run": self.run.exact_name, "keys": keys}], lambda answers: None)

    def discard_unconfirmed(self) -> Task[None]:
        """A write that failed may have landed. Only those that did are condemned, or an outage would fill the log."""
        if not (packs := list(self._unconfirmed)):
            return
        first_keys = {member_keys(pack, 1)[0]: (pack, count) for pack, count in packs}
        looking = in_background(lambda: self.run.folder().present(first_keys))
        yield looking
        for key in sorted(looking.result()):
            self.discard(*member_keys(*first_keys[key]))
        checked = set(packs)
        self._unconfirmed = deque((each for each in self._unconfirmed if each not in checked), _MOST_UNCONFIRMED)
