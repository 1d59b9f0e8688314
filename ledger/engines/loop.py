"""The one loop that continues a call on a source: its budget, its seeds, its retries and why it ended.

`Progress` has the rules, and does no I/O, so a decoder that steps a whole batch uses it directly. `ask_until_ended`
makes the requests, `persist` outlasts failures, and `continue_call` puts them together for a call of the ledger.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, Self, TypeVar

from prefix_ledger.core.errors import EngineUnreachable, Interrupted
from prefix_ledger.core.resume import Ending, after_prefix, can_continue, stop_of
from prefix_ledger.engines.noise import mix
from prefix_ledger.engines.source import Rest, Source, Tokens
from prefix_ledger.runtime.retry import Retry

__all__ = [
    "Progress",
    "after_prefix",
    "ask_until_ended",
    "can_continue",
    "continue_call",
    "finish",
    "persist",
    "sealed_as",
]

T = TypeVar("T")
Result = TypeVar("Result", covariant=True)
FindStop = Callable[[list[int], int], int | str | None]

_SEALED_AS = ("stop", "length", "tool_calls", "content_filter")


class OpenCall(Protocol[Result]):
    """What the loop uses of a `Call` or an `AsyncCall`."""

    @property
    def ids(self) -> list[int]: ...
    @property
    def remaining(self) -> int: ...
    @property
    def sampling(self) -> dict[str, Any]: ...
    @property
    def done(self) -> bool: ...
    @property
    def result(self) -> Result: ...
    @property
    def seal(self) -> Callable[..., Any]: ...
    def append(self, ids: Any, logprobs: Any, *, weight_version: int | None, arrays: Any, last: bool) -> None: ...
    def set_prompt_arrays(self, arrays: Mapping[str, Any]) -> None: ...


def sealed_as(finish_reason: str) -> str:
    """The ledger's name for a reason that an engine gave."""
    return finish_reason if finish_reason in _SEALED_AS else "unknown"


class Progress:
    """How far one call has come. `ending` is None until it is known why the call ended.

    `remaining` and `sampling` are for what follows the prefix. `keep` is given the tokens that belong to the call.
    `find_stop(context, generated)` names a token or string at which the output must end, whatever the source does.
    """

    find_stop_blocks = False

    def __init__(
        self,
        prompt: Sequence[int],
        prefix: Sequence[int],
        remaining: int,
        sampling: Mapping[str, Any],
        seed: int | None = None,
        keep: Callable[[Tokens], None] | None = None,
        find_stop: FindStop | None = None,
    ) -> None:
        self.context = [*map(int, prompt), *map(int, prefix)]
        self.position = self._start = len(prefix)
        self.remaining, self.sampling, self.seed = remaining, sampling, seed
        self.keep, self._find_stop = keep, find_stop
        self.ending: Ending | None = None
        self.is_whole_only = False
        self._held: list[Tokens] = []
        self._counts: Counter[str] = Counter()

    @classmethod
    def of(
        cls, call: OpenCall[Any], prompt: Sequence[int], *, seed: int | None = None, labels: Collection[str] = ()
    ) -> Self:
        """It appends to the call. `labels` are settings that only tell calls apart, and are not for the engine."""

        def keep(tokens: Tokens) -> None:
            if tokens.prompt_arrays:
                call.set_prompt_arrays(tokens.prompt_arrays)
            if tokens.ids:
                # A restart recognises a stop token that the settings name, so a flush may save that one.
                last = tokens.finish_reason not in (None, "length") and not stop_of(call.sampling, tokens.ids)
                version = tokens.weight_version
                call.append(tokens.ids, tokens.logprobs, weight_version=version, arrays=tokens.arrays, last=last)

        sampling = {name: value for name, value in call.sampling.items() if name not in labels}
        return cls(prompt, call.ids, call.remaining, sampling, seed, keep)

    def rest(self, *, keeps_seed: bool = False, most: int | None = None) -> Rest:
        """The next request. Most engines count their draws from its start, so one seed would repeat the same noise."""
        seed = self.seed if keeps_seed or self.seed is None else mix(self.seed % 2**64, self.position) % 2**31
        cut, sampling = len(self.context) - self.position, after_prefix(self.sampling, self.position - self._start)
        return Rest(self.context[:cut], self.context[cut:], min(most or self.remaining, self.remaining), sampling, seed)

    def take(self, tokens: Tokens, *, allows_nan: bool = False) -> Tokens:
        """Gives those of the tokens that belong to the call, with a `finish_reason` only if the call has ended.

        A source's `length` says that one request has run out. That ends the call only if its budget has, too.
        """
        tokens.check(allows_nan=allows_nan)
        count, reason, stop = min(len(tokens.ids), self.remaining), tokens.finish_reason, tokens.stop_reason
        found = None
        if self._find_stop is None:
            self.context += tokens.ids[:count]
        else:
            for number, token in enumerate(tokens.ids[:count], 1):
                self.context.append(token)
                if (found := self._find_stop(self.context, self.position + number)) is not None:
                    count = number
                    break
        self.position += count
        self.remaining -= count
        if found is not None:
            reason, stop = "stop", found
        elif count < len(tokens.ids):
            reason, stop = "length", None
        elif reason == "length" and self.remaining and not self.is_whole_only:
            reason = None
        if count < len(tokens.ids):
            arrays = tokens.arrays and {name: rows[:count] for name, rows in tokens.arrays.items()}
            tokens = replace(tokens, ids=tokens.ids[:count], logprobs=tokens.logprobs[:count], arrays=arrays)
        tokens.finish_reason, tokens.stop_reason = reason, stop
        self._held.append(tokens)
        if reason or not self.is_whole_only:
            held, self._held = self._held, []
            for each in held:
                if each.counts:
                    self._counts.update(each.counts)
                if self.keep:
                    self.keep(each)
        if reason:
            self.ending = Ending(sealed_as(reason), stop, meta=dict(self._counts) or None)
        return tokens

    def end(self, finish_reason: str, stop_reason: int | str | None = None) -> Tokens:
        """Ends the call with the tokens that it has."""
        self.remaining = 0
        return self.take(Tokens([], [], finish_reason, stop_reason))

    def end_if_over(self, longest_input: int | None = None) -> Tokens | None:
        """A stream can break between a call's last token and the reason. Nothing may then be asked for after it."""
        if self._find_stop:
            stop = self._find_stop(self.context, self.position) if self.position == self._start else None
            if stop is not None:
                return self.end("stop", stop)
        elif self.position > self._start and (
            found := stop_of(self.sampling, self.context[self._start - self.position :])
        ):
            return self.end("stop", found.stop_reason)
        is_too_long = self.position and longest_input is not None and len(self.context) > longest_input
        return self.end("length") if self.remaining <= 0 or is_too_long else None

    def forget_held(self) -> None:
        """Goes back to the last token that was kept."""
        count, self._held = sum(len(each.ids) for each in self._held), []
        del self.context[len(self.context) - count :]
        self.position -= count
        self.remaining += count


async def ask_until_ended(source: Source, progress: Progress) -> AsyncGenerator[Tokens]:
    """Gives the call's tokens over as many requests as it takes. After an `Interrupted`, it can be started again.

    A call whose grammar or penalty would start over in a continuation is asked for whole, and kept only once it is.
    """

    async def decide(step: Callable[[], T]) -> T:
        return await asyncio.to_thread(step) if progress.find_stop_blocks else step()

    progress.is_whole_only = not can_continue(progress.sampling, source.continues)
    while not (over := await decide(lambda: progress.end_if_over(source.longest_input))):
        start, most, reason = progress.position, None if progress.is_whole_only else source.slice_tokens, None
        if most and source.longest_input is not None and len(progress.context) + most > source.longest_input:
            most = None  # no slice could follow this one
        try:
            async with aclosing(source.stream(progress.rest(keeps_seed="seed" in source.continues, most=most))) as news:
                async for arrived in news:
                    reason = arrived.finish_reason
                    yield await decide(partial(progress.take, arrived, allows_nan=source.allows_nan))
                    if progress.ending:
                        return
                    if reason:
                        break
        finally:
            progress.forget_held()
        if progress.position == start:
            if not reason:
                raise Interrupted("its stream ended early")
            progress.remaining = 0  # the engine has no room for one more token
    yield over


async def persist(
    attempt: Callable[[], Awaitable[T]], retry: Retry, who: str, position: Callable[[], int] = lambda: 0
) -> T:
    """Tries again after each `Interrupted`. Patience starts afresh whenever `position` has grown."""
    failures = 0
    while True:
        before = position()
        try:
            return await attempt()
        except Interrupted as cause:
            if not failures or position() > before:
                failures, pause_after = 0, retry.pauses(warns=False)
            failures += 1
            try:
                pause = pause_after(cause)
            except Interrupted:
                raise EngineUnreachable(f"{who} failed {failures} times in a row: {cause}.") from cause
        await asyncio.sleep(pause)


async def finish(source: Source, progress: Progress) -> Ending:
    """Takes a call to its end, through any failures that the source's `retry` allows."""

    async def attempt() -> Ending:
        async for _ in ask_until_ended(source, progress):
            pass
        assert progress.ending
        return progress.ending

    return await persist(attempt, source.retry, source.description, lambda: progress.position)


async def continue_call(
    call: OpenCall[T], prompt: Sequence[int], source: Source, *, seed: int | None = None, labels: Collection[str] = ()
) -> T:
    """Generates what an `AsyncCall` lacks, and seals it. After an error it keeps its tokens, unsealed.

    `labels` are settings of the call that only tell it from others, and are not for the engine.
    """
    if not call.done:
        ending = await finish(source, Progress.of(call, prompt, seed=seed, labels=labels))
        await call.seal(ending.finish_reason, stop_reason=ending.stop_reason, meta=ending.meta)
    return call.result
