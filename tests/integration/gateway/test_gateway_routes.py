"""/v1/responses and /v1/messages."""

import itertools
import json

import pytest

from tests.support.engines.stand_in_api import ANSWERS, EVENTS, MESSAGES, RESPONSES
from tests.support.processes import wait_until

ROUTES = list(itertools.product([RESPONSES, MESSAGES], [False, True]))


def first_turn(route, streamed):
    asked = [{"role": "user", "content": "q"}]
    return {"model": "m", "stream": streamed, "input" if route == RESPONSES else "messages": asked}


def next_turn(route, body, number):
    """As clients send an answer back: without its reasoning, and with its arguments written in their own way."""
    whole, _ = ANSWERS[route](number, body)
    if route == MESSAGES:
        said = [{"role": "assistant", "content": whole["content"]}]
        return body | {"messages": [*body["messages"], *said, {"role": "user", "content": "result"}]}
    said = [{"role": "assistant", "content": f"answer-{number}"}, whole["output"][2] | {"arguments": '{"a":1}'}]
    return body | {"input": [*body["input"], *said, {"type": "function_call_output", "output": "result"}]}


def test_an_unfinished_conversation_is_replayed_byte_for_byte(wrapper, api, threads):
    wrapper.launch()
    bodies = [(route, first_turn(route, streamed)) for route, streamed in ROUTES]
    finished = [wrapper.post(route, body).content for route, body in bodies]
    first = [wrapper.post(route, body) for route, body in bodies]
    api.is_stalled = True
    for number, (route, body) in enumerate(bodies, len(bodies)):
        threads.submit(wrapper.post, route, next_turn(route, body, number))
    unfinished = "SELECT FROM ledger.rollouts WHERE NOT complete"
    wait_until(lambda: len(wrapper.query(unfinished)) == api.stalled == len(bodies))
    wrapper.kill()
    api.is_stalled = False

    wrapper.launch()
    for (route, body), live in zip(bodies, first, strict=True):
        again = wrapper.post(route, body)
        assert (again.content, again.headers["content-type"]) == (live.content, live.headers["content-type"])
        assert wrapper.post(route, body).content not in (*finished, live.content)
    assert wrapper.metric('tokens_total{source="reused"}') == 5 * len(bodies)


@pytest.mark.parametrize("streamed", [False, True])
def test_previous_response_id_outlasts_the_servers_memory_and_the_gateways(serve, api, streamed):
    gateway, turn = serve("--endpoint", api.url), {"model": "m", "stream": streamed, "instructions": "be brief"}
    gateway.post(RESPONSES, turn | {"input": "one"})
    assert gateway.post(RESPONSES, turn | {"input": "two", "previous_response_id": "resp-0"}).status_code == 200
    gateway.kill()
    gateway.start()
    third = turn | {"input": [{"role": "user", "content": "three"}], "previous_response_id": "resp-1"}
    assert b"answer-2" in gateway.post(RESPONSES, third).content
    one, two, three = ({"role": "user", "content": text} for text in ("one", "two", "three"))
    outputs = [ANSWERS[RESPONSES](number, {})[0]["output"] for number in range(2)]
    assert api.requests[-1][1] == turn | {"input": [one, *outputs[0], two, *outputs[1], three]}

    assert gateway.post(RESPONSES, third, Authorization="Bearer another").status_code == 404
    gateway.post(RESPONSES, turn | {"input": "unstored", "store": False})
    assert "no such response" in gateway.post(RESPONSES, third | {"previous_response_id": "resp-3"}).text


def test_a_stream_that_breaks_ends_in_the_routes_own_error_and_is_not_kept(serve, api):
    gateway = serve("--endpoint", api.url)
    for route in (RESPONSES, MESSAGES):
        api.replies.append((200, {"Content-Type": EVENTS}, [*ANSWERS[route](99, {})[1][:2], None]))
        *_, name, data = gateway.post(route, first_turn(route, True), Idempotency_Key=route).text.strip().split("\n")
        assert (name, json.loads(data[5:])["error"]["code"]) == ("event: error", "stream_broken")
        assert "-99" not in gateway.post(route, first_turn(route, True), Idempotency_Key=route).text


def test_a_second_asker_shares_a_long_stream_and_both_get_every_event(serve, api, threads):
    gateway, body = serve("--endpoint", api.url), first_turn(MESSAGES, True)
    start, block, delta, *rest = ANSWERS[MESSAGES](0, {})[1]
    events = [start, block, *[delta] * 5000, *rest]
    api.replies.append((200, {"Content-Type": EVENTS}, events))
    api.is_stalled = True
    asked = [threads.submit(gateway.post, MESSAGES, body, Idempotency_Key="k") for _ in range(2)]
    wait_until(lambda: gateway.metric("running") == 2)
    api.is_stalled = False
    replies = [*(each.result() for each in asked), gateway.post(MESSAGES, body, Idempotency_Key="k")]
    assert ([each.content for each in replies], len(api.requests)) == ([b"".join(events)] * 3, 1)
