"""The one client of vLLM: reading its streams, finding out what it can continue, and a source on /v1/completions."""

from __future__ import annotations

import math
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any, Self

from aiohttp import ClientResponse

from prefix_ledger.core.errors import EngineFault, Interrupted, UsageError
from prefix_ledger.core.resume import can_continue
from prefix_ledger.engines.servers.endpoint import UNEXPECTED, Ask, Endpoint, Json
from prefix_ledger.engines.servers.witness import ask_again
from prefix_ledger.engines.source import Rest, Source, Tokens

# The reasons that vLLM, SGLang, DeepSeek and routers give for an answer that they broke off.
INTERRUPTIONS = ("abort", "aborted", "error", "cancelled", "server_interrupted", "insufficient_system_resource")
PLUGIN_FIELD, PLUGIN_HEADER = "prefix_ledger", {"x-prefix-ledger-protocol": "1"}
# Its repetition penalty counts the prompt, where a continuation has its prefix. The rest need that to be output.
_ALWAYS = frozenset({"repetition_penalty"})
_WITH_PLUGIN = frozenset(
    {"structured_outputs", "response_format", "json_schema", "presence_penalty", "frequency_penalty", "bad_words"}
    | {"thinking_token_budget", "stop"}
)
_COMPLETIONS = "/v1/completions"
_REASONS: dict[object, str | None] = {"tool_calls": "stop", **dict.fromkeys(INTERRUPTIONS)}  # as the tokens have them
_PROBE_TOKENS, _PROBE_CUT = 12, 4
SILENCE_SECONDS = 3600.0  # a request may wait its turn behind a whole batch


def tokens_of(choice: Json) -> Tokens:
    """From a chunk of a chat, a completion or `generate`. A chunk that reports an abort can still carry tokens."""
    listed = choice.get("logprobs") or {}
    logprobs = listed.get("token_logprobs") or [entry["logprob"] for entry in listed.get("content") or ()]
    return _tokens(choice.get("token_ids") or [], logprobs, choice)


def tokens_of_record(record: Json) -> Tokens:
    """From our plug-in, whose protocol is in docs/guides/vllm.md."""
    return _tokens(record["ids"], record["logprobs"], record)


def _tokens(ids: list[int], logprobs: list[Any], ending: Json) -> Tokens:
    if None in logprobs:  # JSON has no NaN, so servers send null
        logprobs = [math.nan if each is None else each for each in logprobs]
    reason = ending.get("finish_reason")
    return Tokens(ids, logprobs, _REASONS.get(reason, reason), ending.get("stop_reason"))


def raise_if_aborted(choice: Json) -> None:
    if choice.get("finish_reason") in INTERRUPTIONS:
        raise Interrupted("it aborted the request")


def ended_early() -> Interrupted:
    return Interrupted("its stream ended early", is_answer=True)


def is_from_plugin(response: ClientResponse) -> bool:
    return all(response.headers.get(name) == value for name, value in PLUGIN_HEADER.items())


def is_plugins_refusal(status: int, content: bytes) -> bool:
    return status == 400 and b'"param":"%b"' % PLUGIN_FIELD.encode() in content


async def find_plugin(ask: Ask) -> frozenset[str] | None:
    """What the server continues with our plug-in, or None if it does not have that."""
    try:
        about = await ask_again(ask, "/v1/prefix-ledger", None)
        return _ALWAYS.union(_WITH_PLUGIN, ["seed"] * about["seed"]) if about["protocol"] == 1 else None
    except (Interrupted, *UNEXPECTED):  # a router may answer an unknown path in any way
        return None


async def find_what_continues(ask: Ask, model: str) -> frozenset[str]:
    """What the server continues with the saved tokens in a request's prompt."""
    return _ALWAYS.union(["seed"] * await _resumes_a_seed(ask, model))


async def _resumes_a_seed(ask: Ask, model: str) -> bool:
    """A server that keys its noise by seed and position does. One that counts draws from a request's start does not."""

    async def draw(prefix: list[int]) -> list[int]:
        body = {"model": model, "prompt": [32, *prefix], "max_tokens": _PROBE_TOKENS - len(prefix), "seed": 1}
        # A server that returns candidate sets fails a request without a `top_k`.
        body |= {"temperature": 2.0, "top_k": 64, "top_p": 1.0, "min_p": 0.0, "ignore_eos": True}
        # The bias leaves many tokens about equally likely, so that no match is by chance.
        body |= {"logit_bias": dict.fromkeys(map(str, range(32, 96)), 100), "return_token_ids": True}
        return list((await ask(_COMPLETIONS, body))["choices"][0]["token_ids"])

    # A server may refuse the probe or garble its answer. A real call will then name the cause, if it has the same.
    with suppress(*UNEXPECTED):
        drawn = await draw([])
        return await draw(drawn[:_PROBE_CUT]) == drawn[_PROBE_CUT:] != drawn[:-_PROBE_CUT]
    return False


class VllmSource(Source):
    """A vLLM server, with token ids in and out. A call's settings go to it under their own names.

    For a trainer, `fields` gives more of each request's body, and `weight_version` says which weights are generating.
    With `top`, so many of the likeliest tokens are kept at each place, in the arrays `top_ids` and `top_logprobs`.
    """

    context_length: int

    def __init__(self, endpoint: Endpoint, model: str) -> None:
        self._endpoint, self.model = endpoint, model
        self.retry, self.description = endpoint.retry, endpoint.description
        self.fields: Callable[[], Json] = dict
        self.weight_version: Callable[[], int | None] = lambda: None
        self.top = 0
        self._found = _ALWAYS

    @property
    def continues(self) -> frozenset[str]:  # type: ignore[override]
        """The plug-in gives no other tokens' log-probabilities."""
        return self._found - _WITH_PLUGIN if self.top else self._found

    async def probe(self) -> None:
        endpoint = self._endpoint
        self._found = await find_plugin(endpoint.ask) or await find_what_continues(endpoint.ask_patiently, self.model)

    @classmethod
    async def connect(cls, url: str | Endpoint, model: str | None = None) -> Self:
        """`model` is by default the first that the server lists. Use it in `async with`, or `close` it."""
        endpoint = Endpoint(url, timeout=SILENCE_SECONDS) if isinstance(url, str) else url
        try:
            with endpoint.understanding():
                cards = {card["id"]: card for card in (await endpoint.ask_patiently("/v1/models"))["data"]}
                source = cls(endpoint, model or next(iter(cards), ""))
                if (card := cards.get(source.model)) is None:
                    raise UsageError(f"The server has no model {model!r}. It has {[*cards][:8]}.")
                source.context_length = card.get("max_model_len") or cards[card["parent"]]["max_model_len"]
                await source.probe()
                return source
        except BaseException:
            await endpoint.close()
            raise

    async def close(self) -> None:
        """A call that is still running gets an error, and is not sealed."""
        await self._endpoint.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def stream(self, rest: Rest) -> AsyncGenerator[Tokens]:
        body = {"model": self.model, "seed": rest.seed and rest.seed % 2**31, **rest.sampling, **self.fields()}
        body.pop("eos_token_id", None)  # it is for the ledger, and the server has its own
        plainly = self.continues - _WITH_PLUGIN
        needs_plugin = (
            rest.prefix and plainly != self.continues and not can_continue(rest.sampling, plainly, strict=False)
        )
        return (self._after_output if needs_plugin else self._after_prompt)(body, rest)

    async def _after_output(self, body: Json, rest: Rest) -> AsyncGenerator[Tokens]:
        """The plug-in takes the prefix as output, so the limits are the whole call's."""
        endpoint, saved = self._endpoint, len(rest.prefix)
        if "min_tokens" in body:  # once it has been met, only a stop string in the last token can have ended the call
            body["min_tokens"] = saved + (body["min_tokens"] or -1)
        body |= {"prompt": rest.prompt, "max_tokens": saved + rest.max_tokens, "stream": False, "logprobs": None}
        body[PLUGIN_FIELD] = {"ids": rest.prefix, "logprobs": [0.0] * saved, "repeat": False}

        def require_plugin(response: ClientResponse) -> None:
            if not is_from_plugin(response):
                cause = "came back without the prefix-ledger plug-in, which a call needs in order to continue"
                raise EngineFault(f"{self.description} {cause}. Start the job again.")

        try:
            with endpoint.understanding():
                async with aclosing(endpoint.events(_COMPLETIONS, body, PLUGIN_HEADER, began=require_plugin)) as stream:
                    async for records in stream:
                        for record in records:
                            yield replace(tokens_of_record(record), weight_version=self.weight_version())
                            raise_if_aborted(record)
        except UsageError as error:
            if not error.details.get("has_ended"):
                raise
            yield Tokens(finish_reason="stop")
        raise ended_early()

    def _after_prompt(self, body: Json, rest: Rest) -> AsyncGenerator[Tokens]:
        body |= {"prompt": rest.ids, "max_tokens": rest.max_tokens, "stream": True, "logprobs": self.top}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}

        def arrays_of(choice: Json) -> dict[str, Any] | None:
            return self._top_arrays(choice["logprobs"]["top_logprobs"]) if self.top else None

        return self._streamed(_COMPLETIONS, body, rest, arrays_of)

    async def _streamed(
        self, path: str, body: Json, rest: Rest, arrays_of: Callable[[Json], dict[str, Any] | None]
    ) -> AsyncGenerator[Tokens]:
        with self._endpoint.understanding():
            async with aclosing(self._endpoint.events(path, body)) as stream:
                async for events in stream:
                    # The usage report, which a server can be set to send always, has no choice.
                    for choice in (choice for event in events for choice in event["choices"]):
                        if read := choice.get("prompt_token_ids"):
                            self._endpoint.check_prompt_length(len(rest.ids), len(read))
                        tokens = tokens_of(choice)
                        tokens.weight_version = self.weight_version()
                        tokens.arrays = arrays_of(choice) if tokens.ids else None
                        yield tokens
                        raise_if_aborted(choice)
        raise ended_early()

    def _top_arrays(self, tops: list[dict[str, float]]) -> dict[str, Any]:
        """vLLM adds the sampled token if it is not among them, so a row has one more place, which may be padding."""
        rows = [[*top.items(), *[("-1", 0.0)] * (self.top + 1 - len(top))] for top in tops]
        return {
            "top_ids": [[int(token.removeprefix("token_id:")) for token, _ in row] for row in rows],
            "top_logprobs": [[float(logprob) for _, logprob in row] for row in rows],
        }
