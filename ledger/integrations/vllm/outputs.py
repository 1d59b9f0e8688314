"""Gives a route the saved tokens and then the new ones, as if the engine had just made them all.

The route's parsers, usage and events therefore see one whole answer. It gets one token at a time, however the engine
grouped them, so the same tokens always make the same events.
"""

from __future__ import annotations

import asyncio
import copy
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from vllm.outputs import CompletionOutput
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.detokenizer import IncrementalDetokenizer
from vllm.v1.engine.logprobs import LogprobsProcessor
from vllm.v1.outputs import LogprobsLists

from prefix_ledger.integrations.vllm.call import Call, Refused

INTERRUPTIONS = ("abort", "error")
_UNKNOWN_RANK = 0
_TOKENS_BETWEEN_PAUSES = 32  # a long saved answer must not hold up the server's other streams


class _Answer:
    """The text and log-probabilities of an answer, made by vLLM's own classes under the route's settings."""

    def __init__(self, params: Any, tokenizer: Any, first: Any) -> None:
        request = SimpleNamespace(
            sampling_params=params,
            prompt_token_ids=first.prompt_token_ids,
            prompt_embeds=None,
            request_id=first.request_id,
        )
        tokenizer = tokenizer if params.detokenize else None
        self._text = IncrementalDetokenizer.from_new_request(tokenizer, request)
        self._scores = LogprobsProcessor.from_new_request(tokenizer, request)
        self.is_streamed = params.output_kind == RequestOutputKind.DELTA

    def add(self, token: int, logprob: float, rank: int, is_stop_token: bool = False) -> str | None:
        """Gives the stop string that this token completes, if any."""
        if self._scores.logprobs is not None:
            row = LogprobsLists(np.array([[token]]), np.array([[logprob]]), np.array([rank]))
            self._scores._update_sample_logprobs(row)
        stop: str | None = self._text.update([token], is_stop_token)
        return stop

    def output(self, like: Any, ids: list[int], **ending: Any) -> Any:
        """For a stream, what `ids` have added. Otherwise the whole answer."""
        logprobs = self._scores.logprobs
        if self.is_streamed and logprobs:
            logprobs = logprobs[len(logprobs) - len(ids) :]
        output = copy.copy(like)
        output.finished = bool(ending)
        output.outputs = [
            CompletionOutput(
                index=0,
                text=self._text.get_next_output_text(bool(ending), self.is_streamed),
                token_ids=ids if self.is_streamed else self._text.output_token_ids,
                cumulative_logprob=self._scores.cumulative_logprob,
                logprobs=logprobs,
                **ending,
            )
        ]
        return output


async def whole_answer(
    call: Call, from_engine: AsyncGenerator[Any], params: Any, tokenizer: Any
) -> AsyncGenerator[Any]:
    """When a `yield` returns, the route has written all that it has to say of that token."""
    answer = None
    try:
        async with aclosing(from_engine):
            async for output in from_engine:
                if answer is None:
                    answer = _Answer(params, tokenizer, output)
                    async for piece in _saved_outputs(call, answer, output):
                        yield piece
                (made,) = output.outputs
                is_whole = made.finish_reason not in (None, *INTERRUPTIONS)
                for count, token in enumerate(made.token_ids, 1):
                    score, is_last = made.logprobs[count - 1][token], is_whole and count == len(made.token_ids)
                    is_stop_token = is_last and made.finish_reason == "stop" and not isinstance(made.stop_reason, str)
                    stop = answer.add(token, score.logprob, score.rank, is_stop_token)
                    if stop or is_last:
                        await call.flush()
                        call.add(token, score.logprob)
                        call.ending = {
                            "finish_reason": "stop" if stop else made.finish_reason,
                            "stop_reason": stop or made.stop_reason,
                        }
                        await from_engine.aclose()  # after a stop string that only we saw, it is still generating
                        yield answer.output(output, [token], **call.ending, **_totals(made, len(call.saved.ids)))
                        return
                    if answer.is_streamed:
                        yield answer.output(output, [token])
                    call.add(token, score.logprob)
                await call.flush()
                if made.finish_reason:
                    call.ending = {"finish_reason": made.finish_reason, "stop_reason": made.stop_reason}
                    yield answer.output(output, [], **call.ending)
    except Exception as error:
        call.error = error
        raise


async def _saved_outputs(call: Call, answer: _Answer, like: Any) -> AsyncGenerator[Any]:
    saved = call.saved
    for count, (token, logprob) in enumerate(zip(saved.ids, saved.logprobs, strict=True), 1):
        if answer.add(token, logprob, _UNKNOWN_RANK):
            raise Refused("The saved answer has a stop string that ends it.")
        if answer.is_streamed:
            yield answer.output(like, [token])
        if not saved.repeat:
            call.text.clear()
        if count % _TOKENS_BETWEEN_PAUSES == 0:
            await asyncio.sleep(0)


def _totals(made: Any, saved: int) -> dict[str, Any]:
    """What comes only with the last token. The engine counted from its first new one."""
    spans = made.weight_versions and [
        replace(span, start=span.start + saved, end=span.end + saved) for span in made.weight_versions
    ]
    return {"weight_versions": spans, "spec_decode_metrics": made.spec_decode_metrics}
