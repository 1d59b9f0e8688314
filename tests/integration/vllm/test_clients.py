"""The gateway, `generate`'s engine and the trainers' source on the real vLLM with its plug-in, through kills."""

import asyncio
import itertools
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import pytest

from prefix_ledger.engines import Request, VllmSource, continue_call, open_engine
from tests.support.engines.scripted_model import write_scripted_model
from tests.support.engines.source_contract import CallInMemory
from tests.support.engines.vllm_plugin import (
    COMPLETIONS,
    OPTIONS,
    REQUESTS,
    SCHEMA,
    ask,
    chat,
    events_of,
    gist,
    http,
    post,
    responses,
    words,
)
from tests.support.engines.vllm_server import Vllm
from tests.support.jobs.engine_loop import assert_continues, resumed, run
from tests.support.processes import wait_until
from tests.support.services.gateway import Gateway, joined
from tests.support.services.valve import Valve

pytestmark = pytest.mark.isolated

# Each ends with its schema's object or its tool call, which has more tokens than `INSIDE`.
KILLED = (
    "grammar_schema",
    "grammar_forced_tool",
    "responses_grammar",
    "responses_tool",
    "messages_grammar",
    "messages_tool",
)
INSIDE = 8
_keys = map(str, itertools.count())


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    with Vllm(write_scripted_model(folder / "tiny"), folder / "log", *OPTIONS, plugin=True) as server:
        yield server


@pytest.fixture(scope="module")
def valve(vllm):
    with Valve(vllm.url) as valve:
        yield valve


@pytest.fixture(scope="module")
def gateway(module_url, tmp_path_factory, valve):
    with Gateway(module_url, tmp_path_factory.mktemp("gateway"), "--endpoint", valve.url) as gateway:
        yield gateway


def text_of(url, route, body, key):
    response = http.post(url + route, json=body, headers={"Idempotency-Key": key})
    assert response.status_code == 200, response.text
    return response.text


def ids_in(text):
    """The ids of the response, its items and its tool calls, wherever they are named."""
    found = []
    for line in filter(None, (line.removeprefix("data: ") for line in text.split("\n") if "{" in line)):
        json.loads(
            line, object_hook=lambda each: found.extend(each[n] for n in ("id", "item_id", "call_id") if each.get(n))
        )
    return found


def assert_is_vllms_own(text, own):
    """Also that it has no gap or repeat, and that what has one id in vLLM's reply has one in this."""
    assert gist(text) == gist(own)
    assert len(set(ids_in(text))) == len(set(ids_in(own)))
    numbers = [event["sequence_number"] for event in events_of(text) if "sequence_number" in event]
    assert numbers == list(range(len(numbers)))


class Stalled:
    """A stream through the gateway, whose engine has stalled near the end. `heard` has what its client has read."""

    def __init__(self, name, vllm, valve, gateway, threads):
        self.route, body = REQUESTS[name]
        self.body = (
            body | {"stream": True} | ({"stream_options": {"include_usage": True}} if "grammar_" in name else {})
        )
        self.own, self.tokens = text_of(vllm.url, self.route, self.body, "-"), len(ask(vllm.url, self.route, body).ids)
        for _ in range(10):  # a busy server can send so many tokens at once that the stall falls before that part
            self.key, self.heard, valve.stopped_at = next(_keys), [], []
            valve.cuts.append(("stall", self.tokens - 3))
            self.reading = threads.submit(self._read, gateway, self.key, self.heard)
            self.saved = wait_until(lambda: valve.stopped_at)[0]
            self.gate = valve.released
            valve.released = threading.Event()
            if self.tokens - self.saved <= INSIDE:
                return
            self.gate.set()
            self.reading.result()
        pytest.fail("no stall fell inside the schema or the tool call")

    def _read(self, gateway, key, heard):
        with http.stream("POST", gateway.url + self.route, json=self.body, headers={"Idempotency-Key": key}) as reply:
            heard.extend(reply.iter_text())
        return "".join(heard)


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(16)
    yield pool
    pool.shutdown(wait=False)


@pytest.mark.parametrize("name", REQUESTS)
def test_an_answer_that_breaks_twice_is_vllms_own(vllm, valve, gateway, name):
    route, body = REQUESTS[name]
    tokens = len(ask(vllm.url, route, body).ids)
    for streamed in (True, False):
        body = body | {"stream": streamed}
        valve.cuts.clear()
        valve.cuts.extend([("break", tokens // 2), ("break", 1)])
        valve.tokens, key = 0, next(_keys)
        text, own = text_of(gateway.url, route, body, key), text_of(vllm.url, route, body, "-")
        # The token route names the weights that made each token, which the server knows only of the new ones.
        assert_is_vllms_own(*(re.sub(r'"start":\d+', '"start":0', each) for each in (text, own)))
        assert (valve.tokens, text_of(gateway.url, route, body, key)) == (tokens, text)
    valve.cuts.clear()
    assert gateway.metric("restarts_total") == 0


@pytest.mark.parametrize("name", KILLED)
def test_sigkill_of_the_gateway_inside_a_schema_or_a_tool_call(vllm, valve, gateway, threads, name):
    stream = Stalled(name, vllm, valve, gateway, threads)
    gateway.wait_for_durable(stream.saved)
    gateway.kill()
    assert isinstance(stream.reading.exception(), httpx.TransportError)
    stream.gate.set()
    valve.tokens = 0
    text = text_of(gateway.start().url, stream.route, stream.body, stream.key)
    assert_is_vllms_own(text, stream.own)
    assert valve.tokens == stream.tokens - stream.saved
    before = ids_in("".join(stream.heard))
    assert before and ids_in(text)[: len(before)] == before
    assert gateway.query("SELECT * FROM ledger.violations") == []


def test_sigkill_of_vllm_inside_a_grammar_responses_and_messages_in_mid_stream(vllm, valve, gateway, threads):
    streams = [Stalled(name, vllm, valve, gateway, threads) for name in KILLED]
    vllm.kill()
    valve.tokens = 0
    for stream in streams:
        stream.gate.set()
    vllm.start()
    for stream in streams:
        assert_is_vllms_own(stream.reading.result(), stream.own)
    assert valve.tokens == sum(stream.tokens - stream.saved for stream in streams)
    assert gateway.metric("restarts_total") == 0


def test_responses_follows_one_that_the_server_has_not_stored(vllm, valve, gateway):
    route, body = responses()
    first = gateway.ask(route, body)
    valve.cuts.append(("break", 4))
    second = gateway.ask(route, body | {"previous_response_id": first["id"]})
    assert gist(json.dumps(second["output"][-1])) == gist(json.dumps(first["output"][-1]))
    assert second["usage"]["input_tokens"] > first["usage"]["input_tokens"]
    assert not valve.cuts


@pytest.mark.parametrize("streamed", [True, False])
def test_several_choices_under_a_grammar_each_continue(vllm, valve, gateway, streamed):
    route, body = REQUESTS["grammar_forced_tool"]
    body = body | {"stream": streamed, "stream_options": {"include_usage": True} if streamed else None}
    own = text_of(vllm.url, route, body, "-")
    valve.cuts.extend([("break", 5), ("break", 3)])
    text = text_of(gateway.url, route, body | {"n": 2}, next(_keys))
    (own_last, own_choices), (last, choices) = (
        (events[-1], [choice for event in events for choice in event["choices"]])
        for events in (events_of(each) or [json.loads(each)] for each in (own, text))
    )
    for index in (0, 1):
        one = [choice | {"index": 0} for choice in choices if choice["index"] == index]
        assert gist(json.dumps({"choices": one})) == gist(json.dumps({"choices": own_choices}))
    assert last["usage"]["completion_tokens"] == 2 * own_last["usage"]["completion_tokens"]
    assert (gateway.metric("restarts_total"), list(valve.cuts)) == (0, [])


def test_what_the_plugin_cannot_continue_is_still_answered(vllm, gateway):
    for route, body in [chat(logprobs=True, top_logprobs=2), words(temperature=1, seed=5, frequency_penalty=1)]:
        assert gist(text_of(gateway.url, route, body, next(_keys))) == gist(text_of(vllm.url, route, body, "-"))
    # The gateway does not look for this setting, so it is the plug-in that refuses.
    route, body = REQUESTS["token_route"]
    body = body | {"sampling_params": body["sampling_params"] | {"logprobs": 1, "logprob_token_ids": [7]}}
    assert "cannot be continued" in post(vllm.url, route, body, {}).text
    assert gist(text_of(gateway.url, route, body, next(_keys))) == gist(text_of(vllm.url, route, body, "-"))
    assert gateway.metric("restarts_total") == 0
    route, body = chat(max_tokens=10**6)
    assert gateway.post(route, body).json() == http.post(vllm.url + route, json=body).json()


def test_a_server_that_comes_back_without_the_plugin_gives_no_wrong_answer(vllm, url, tmp_path, threads):
    asked = [(REQUESTS["stop_string"], False), (REQUESTS["grammar_schema"], False), (REQUESTS["responses_text"], True)]
    with Valve(vllm.url) as valve, Gateway(url, tmp_path, "--endpoint", valve.url) as gateway:
        texts = []
        for (route, body), streamed in asked:
            valve.cuts.append(("stall", 12))
            texts.append(threads.submit(text_of, gateway.url, route, body | {"stream": streamed}, next(_keys)))
            wait_until(lambda: len(valve.stopped_at) == len(texts))
        valve.hides_plugin = True
        valve.released.set()
        continued, restarted, broken = (each.result() for each in texts)
    assert joined([json.loads(continued)])["ids"] == ask(vllm.url, *REQUESTS["stop_string"]).ids
    assert gist(restarted) == gist(text_of(vllm.url, *REQUESTS["grammar_schema"], "-"))
    assert events_of(broken)[-1]["error"]["code"] == "stream_broken"


@pytest.mark.parametrize("through", ["vllm", "gateway"])
def test_generates_engine_continues_a_grammar_from_every_token(vllm, request, through):
    with open_engine(vllm.model, request.getfixturevalue(through).url) as engine:
        assert "json_schema" in engine.continues
        asked = Request("r", engine.tokenizer.encode([{"role": "user", "content": "hi"}]), [], 64, json_schema=SCHEMA)
        whole = run(engine, asked)
        assert json.loads(engine.tokenizer.decode(whole.ids).rpartition("</think>")[2]).keys() == {"a", "b"}
        for cut in range(1, len(whole.ids), 1 if through == "vllm" else 9):
            assert_continues(run(engine, resumed(asked, whole, cut)), whole, cut, 1e-4)
        short = run(engine, replace(resumed(asked, whole, 6), remaining=2))
        assert (short.ids, short.finish_reason) == (whole.ids[6:8], "length")


@pytest.mark.parametrize(
    ("prompt", "settings"),
    [
        ("</think>.", {"frequency_penalty": 0.3}),
        ("</think>.", {"structured_outputs": {"regex": "a[bc]{3}( w[0-9]){3}z"}}),
        ("<|answer|>", {"stop": ["STOP"]}),
        ("<|answer|>", {"stop": ["sea", "STOP"], "min_tokens": 8}),
    ],
    ids=["penalty", "grammar", "stop", "stop_and_min_tokens"],
)
def test_a_trainers_call_continues_from_every_token_and_from_its_last(vllm, prompt, settings):
    prompt = http.post(f"{vllm.url}/tokenize", json={"prompt": prompt}).json()["tokens"]
    settings = settings | {"temperature": 0}
    body = {"prompt": prompt, "max_tokens": 20, "logprobs": 0, "return_token_ids": True, **settings}
    own = joined([http.post(vllm.url + COMPLETIONS, json=body).json()])

    async def cut_everywhere():
        async with await VllmSource.connect(vllm.url) as source:
            assert settings.keys() - {"temperature", "min_tokens"} <= source.continues
            for cut in range(len(own["ids"]) + 1):
                call = CallInMemory(20, settings)
                call.append(own["ids"][:cut], own["logprobs"][:cut])
                result = await continue_call(call, prompt, source)
                assert (result.ids, [result.finish_reason]) == (own["ids"], own["finish"]), cut

    asyncio.run(cut_everywhere())
