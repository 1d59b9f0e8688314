"""Whatever works against the server directly works the same through the gateway."""

import asyncio
import base64
import itertools
import json
import random
from contextlib import ExitStack

import httpx
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefix_ledger.engines import Interrupted
from prefix_ledger.gateway.backends import server
from prefix_ledger.gateway.requests import Request
from tests.support.engines.stand_in_api import ANSWERS, EVENTS, StandInApi, chat_body, sse
from tests.support.engines.stand_in_vllm import CHAT, COMPLETIONS
from tests.support.services.gateway import Gateway

JSON = {"Content-Type": "application/json"}
OF_THE_CONNECTION = {"host", "date", "connection", "content-length", "transfer-encoding", "accept-encoding"}
_keys = itertools.count()

WORDS = st.text("abcXYZ019-_=/", min_size=1, max_size=8)
HEADERS = st.dictionaries(
    st.sampled_from(["x-api-key", "api-key", "authorization", "anthropic-version", "x-router", "cookie", "user-agent"]),
    WORDS,
)
REPLY_HEADERS = st.dictionaries(
    st.sampled_from(["retry-after", "x-ratelimit-remaining-tokens", "x-request-id", "location", "set-cookie"]), WORDS
)
SETTINGS = st.fixed_dictionaries(
    {"stream": st.booleans()},
    optional={
        "n": st.integers(1, 8),
        "max_tokens": st.sampled_from([-1, 0, 7, 7.0, "7", None]),
        "seed": st.integers(-1, 2**63 - 1),
        "model": st.sampled_from(["m", "unlisted"]),
        "stream_options": st.just({"include_usage": True}),
        "own": st.recursive(st.text(), lambda inner: st.dictionaries(st.text(), inner, max_size=2), max_leaves=3),
    },
)
ERRORS = st.tuples(
    st.sampled_from([200, 202, 307, 400, 401, 404, 408, 422, 429, 500, 502, 503, 529]),
    st.sampled_from(
        [
            ("application/json", b'{"error": {"message": "nested"}}'),
            ("application/json", b'{"object": "error", "message": "flat"}'),
            ("application/json", b'[{"error": "in a list"}]'),
            ("application/json", b"{torn"),
            ("text/html", b"<h1>a page</h1>"),
        ]
    ),
)


@pytest.fixture(scope="module")
def pair(module_url, tmp_path_factory):
    with ExitStack() as stack:
        api = stack.enter_context(StandInApi())
        gateway = stack.enter_context(Gateway(module_url, tmp_path_factory.mktemp("pair"), "--endpoint", api.url))
        yield api, gateway, stack.enter_context(httpx.Client())


def exchange(client, api, url, body, headers, reply):
    """All that the server and the client see of one request."""
    api.requests.clear()
    api.replies.clear()
    api.replies.append(reply)
    client.cookies.clear()
    response = client.post(url, json=body, headers=headers, timeout=120)
    asked = [(path, sent, without_connection(its)) for path, sent, its in api.requests]
    return asked, response.status_code, without_connection(response.headers), response.content


def without_connection(headers):
    return {name: value for name, value in headers.items() if name not in OF_THE_CONNECTION}


@pytest.mark.slow
@settings(max_examples=150)
@given(
    route=st.sampled_from([*ANSWERS, "/v1/embeddings"]),
    query=st.sampled_from(["", "?api-version=1&a=%20"]),
    own=SETTINGS,
    headers=HEADERS,
    reply_headers=REPLY_HEADERS,
    error=st.none() | ERRORS,
    ending=st.sampled_from(["\n", "\r\n", "an error", "an error at once"]),
    piece=st.integers(1, 400),
)
def test_the_server_and_the_client_see_the_same(pair, route, query, own, headers, reply_headers, error, ending, piece):
    api, gateway, client = pair
    body, headers = chat_body("q") | own, headers | {"idempotency-key": str(next(_keys))}
    whole, events = ANSWERS.get(route, ANSWERS[CHAT])(next(_keys), body)
    status, kind, content = 200, "application/json", json.dumps(whole).encode()
    if error:
        status, (kind, content) = error
    elif own["stream"]:
        failed = [*events[: ending == "an error"], *sse([{"error": {"message": "overloaded"}}, "[DONE]"])]
        kind = EVENTS
        content = (
            b"".join(failed) if "error" in ending else b"".join([b": hi\n\n", *events]).replace(b"\n", ending.encode())
        )
    pieces = [content[at : at + piece] for at in range(0, len(content), piece)]
    reply = status, reply_headers | {"Content-Type": kind}, pieces

    direct = exchange(client, api, api.url + route + query, body, headers, reply)
    assert exchange(client, api, gateway.url + route + query, body, headers, reply) == direct

    asked, *again = exchange(client, api, gateway.url + route + query, body, headers, reply)
    is_whole = route in ANSWERS and not error and not (own["stream"] and "error" in ending)
    assert (again[0], again[2], len(asked)) == (status, content, 0 if is_whole else 1)


@pytest.mark.parametrize("reason", ["abort", "aborted", "server_interrupted", "insufficient_system_resource"])
def test_an_answer_that_the_server_broke_off_is_never_kept(pair, reason):
    api, gateway, _ = pair
    api.replies.clear()
    broken = {"choices": [{"message": {"content": "half"}, "finish_reason": reason}]}
    api.replies.extend([(200, JSON, [json.dumps(broken).encode()])] * 4)
    assert gateway.ask(CHAT, chat_body("q"), Idempotency_Key=reason) == broken  # three times in a row
    assert gateway.ask(CHAT, chat_body("q"), Idempotency_Key=reason)["choices"][0]["finish_reason"] == "stop"

    events = sse([{"choices": [{"delta": {"content": "half"}}]}, {"choices": [{"finish_reason": reason}]}, "[DONE]"])
    api.replies.append((200, {"Content-Type": EVENTS}, events))
    first, second = (list(gateway.events(CHAT, chat_body("q"), Idempotency_Key=f"{reason}!")) for _ in range(2))
    assert (first[-1]["error"]["code"], second[-1]["choices"][0]["finish_reason"]) == ("stream_broken", "stop")


def test_a_recorded_stream_is_given_whole_with_each_choice_and_tool_call_apart(pair):
    api, gateway, _ = pair
    calls = [{"id": name, "function": {"name": name, "arguments": "{"}} for name in "ab"]
    deltas = [{"tool_calls": [each]} for call in calls for each in (call, {"function": {"arguments": "}"}})]
    choices = [{"delta": delta} for delta in deltas] + [{"index": 1, "delta": {"content": "text"}}]
    choices += [{"index": 1, "finish_reason": "stop"}, {"finish_reason": "tool_calls"}]
    usage = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 4, "own": {"a": 1}}}
    api.replies.clear()
    api.replies.append((200, {"Content-Type": EVENTS}, sse([*({"choices": [each]} for each in choices), usage])))
    list(gateway.events(CHAT, chat_body("q", n=2), Idempotency_Key="calls"))
    whole = gateway.ask(CHAT, chat_body("q", n=2), Idempotency_Key="calls")
    first, second = (choice["message"] for choice in whole["choices"])
    assert first["tool_calls"] == [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "ab"]
    assert (second["content"], whole["usage"]) == ("text", usage["usage"])


def test_a_stream_with_an_event_that_cannot_be_read_is_passed_on_and_not_kept(pair):
    """A whole answer that was made of its tape would lack that event's text."""
    api, gateway, _ = pair
    odd = b'data: {"choices": [{"delta": {"content": "lost"}, "logprobs": {"content": [{"logprob": -Infinity}]}}]}\n\n'
    events = [odd, *sse([{"choices": [{"delta": {"content": "!"}, "finish_reason": "stop"}]}, "[DONE]"])]
    api.replies.clear()
    api.replies.append((200, {"Content-Type": EVENTS}, events))
    assert gateway.post(CHAT, chat_body("q") | {"stream": True}, Idempotency_Key="odd").content == b"".join(events)
    api.requests.clear()
    assert gateway.ask(CHAT, chat_body("q"), Idempotency_Key="odd")["choices"][0]["message"]["content"] != "!"
    assert len(api.requests) == 1


def test_a_body_that_only_pythons_parser_takes_reaches_the_server(pair):
    api, gateway, _ = pair
    api.replies.clear()
    assert gateway.http.post(CHAT, content=json.dumps(chat_body("\ud83d"))).status_code == 200
    assert api.requests[-1][1] == chat_body("\ud83d")


@pytest.mark.parametrize(
    "listing", [(403, {}), (500, {}), (200, [{"id": "m"}]), (200, "text"), (200, {"data": [{"id": "a"}, {"id": "b"}]})]
)
def test_a_model_list_is_not_needed_nor_asked_for_with_each_request(pair, listing):
    api, gateway, _ = pair
    api.replies.clear()
    api.listing, before, key = listing, api.listings, f"Bearer {next(_keys)}"
    try:
        for number in range(20):
            gateway.ask(CHAT, chat_body(str(number)), Authorization=key)
    finally:
        api.listing = None
    assert api.listings - before < 10


@pytest.mark.parametrize(("base", "given"), [("/v1beta/openai", "/v1beta/openai/"), ("/team/v1", "/team"), ("", "")])
def test_an_endpoint_is_a_base_url_or_a_root(serve, stack, base, given):
    api = stack.enter_context(StandInApi(base))
    api.listing = 404, {}
    gateway = serve("--endpoint", api.url + given)
    gateway.ask(CHAT, chat_body("q"))
    api.listing = None
    assert gateway.http.get("/v1/models").json()["data"] == [api.card]


@pytest.mark.slow
def test_an_answer_over_64_mib_is_given_and_kept(serve, api):
    text = base64.b64encode(random.Random(0).randbytes(68 * 2**20))
    content = b'{"choices": [{"message": {"content": "a"}, "own": "%b", "finish_reason": "stop"}]}' % text
    api.replies.append((200, JSON, [content]))
    gateway = serve("--endpoint", api.url)
    assert [gateway.post(CHAT, chat_body("q"), Idempotency_Key="k").content == content for _ in range(2)] == [True] * 2


def test_a_large_body_is_not_copied_for_each_choice(gateway, engine):
    before = psutil.Process(gateway.process.pid).memory_info().rss
    gateway.ask(COMPLETIONS, {"prompt": "x" * 2**22, "n": 256, "max_tokens": 1})
    assert [body["n"] for _, body, _ in engine.requests] == [256]
    assert psutil.Process(gateway.process.pid).memory_info().rss - before < 2**28


def test_silence_is_an_outage_only_if_the_server_answers_nothing_else(api, monkeypatch):
    monkeypatch.setattr(server, "_SILENT_SECONDS", 0.5)
    request, api.is_stalled = Request(CHAT, chat_body("q"), {}), True

    async def ask(url, meanwhile):
        endpoint, waiting = server.Server(url), asyncio.create_task(meanwhile())
        try:
            async with endpoint.watch(request):
                return await endpoint.ask(CHAT, request.body)
        finally:
            await waiting
            await endpoint.close()

    async def release_once_it_has_asked():
        while not api.listings:
            await asyncio.sleep(0.01)
        api.is_stalled = False

    async def ask_a_frozen_server():
        async with await asyncio.start_server(lambda *pipes: held.append(pipes), "127.0.0.1") as frozen:
            await ask(f"http://127.0.0.1:{frozen.sockets[0].getsockname()[1]}", lambda: asyncio.sleep(0))

    held = []
    assert asyncio.run(ask(api.url, release_once_it_has_asked))["id"] == "chat-0"
    with pytest.raises(Interrupted, match="stopped answering"):
        asyncio.run(ask_a_frozen_server())


def test_a_request_that_could_be_continued_also_has_its_headers_and_one_try_for_an_error(gateway, engine):
    body = {"prompt": "Once", "max_tokens": 5}
    engine.faults.append(500)
    refused = gateway.post(COMPLETIONS, body, X_Router="a")
    assert (refused.status_code, refused.json()["error"]["message"]) == (500, "cannot serve b'Once'")
    assert [headers["x-router"] for *_, headers in engine.requests] == ["a"]
    assert "aiohttp" in gateway.post(COMPLETIONS, body).headers["server"]
