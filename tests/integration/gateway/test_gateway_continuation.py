"""An answer goes on from its last durable token, whoever dies: the client, the gateway or the engine."""

import itertools

import httpx
import pytest

from tests.support.engines.stand_in_vllm import CHAT, COMPLETIONS, GENERATE, StandInVllm, greedy
from tests.support.processes import wait_until
from tests.support.services.gateway import joined

GREEDY = {"temperature": 0, "max_tokens": 60}
BODIES = {
    CHAT: {"messages": [{"role": "user", "content": "hi"}], "logprobs": True, "return_token_ids": True, **GREEDY},
    COMPLETIONS: {"prompt": "Once", "logprobs": 0, "return_token_ids": True, **GREEDY},
    GENERATE: {"token_ids": [1, 2, 3], "sampling_params": {"logprobs": 1, **GREEDY}},
}


def expected(engine, route):
    ids = greedy(engine.prompt_of(BODIES[route]), 60)
    text = "" if route == GENERATE else bytes(ids).decode(errors="ignore")
    return {"text": text, "ids": ids, "logprobs": [-token / 256 for token in ids], "finish": ["length"]}


def inside_a_character(ids):
    return ids.index("海".encode()[1], 5)


def whole(response):
    (choice,) = response["choices"]
    return joined([{"choices": [{**choice, "delta": choice.get("message", {})}]}])


def test_a_stream_outlasts_every_failure_of_its_engine(gateway, engine):
    for route, fault in itertools.product(BODIES, ("reset", "abort", "error")):
        wanted, before = expected(engine, route), engine.generated
        engine.faults.extend([(fault, inside_a_character(wanted["ids"])), 503, (fault, 7)])
        assert joined(gateway.events(route, BODIES[route])) == wanted
        if fault == "abort":  # the others reset the connection, which may lose tokens that were on their way
            assert engine.generated - before == 60
        engine.faults.append((fault, 9))
        response = gateway.ask(route, BODIES[route])
        assert whole(response) == wanted
        assert response["usage"]["completion_tokens"] == 60
    assert gateway.metric("restarts_total") == 0


def test_a_killed_gateway_continues_each_route_even_on_another_day(gateway, engine, threads):
    wanted = {route: expected(engine, route) for route in BODIES}
    engine.hold_at = cut = inside_a_character(wanted[CHAT]["ids"])
    asked = [threads.submit(gateway.post, route, body) for route, body in BODIES.items()]
    gateway.wait_for_durable(3 * cut)
    gateway.kill()
    assert all(isinstance(each.exception(), httpx.TransportError) for each in asked)
    wait_until(lambda: engine.held == 0)
    engine.hold_at, engine.date = None, "Tuesday"
    gateway.start()
    assert {route: joined(gateway.events(route, body)) for route, body in BODIES.items()} == wanted
    assert engine.generated == 3 * 60
    assert gateway.metric('tokens_total{source="reused"}') == 3 * cut
    assert gateway.query("SELECT * FROM ledger.violations") == []


def test_a_disconnect_pauses_a_sample_for_the_next_asker(gateway, engine):
    engine.hold_at = 20
    stream = gateway.events(GENERATE, BODIES[GENERATE])
    ids = []
    while len(ids) < 20:
        ids += joined([next(stream)])["ids"]
    stream.close()
    wait_until(lambda: engine.held == 0)
    engine.hold_at = None
    assert whole(gateway.ask(GENERATE, BODIES[GENERATE])) == expected(engine, GENERATE)
    assert engine.generated == 60


def test_a_gateway_that_is_told_to_stop_keeps_every_token_that_it_sent(gateway, engine):
    engine.hold_at = 20
    stream, events = gateway.events(GENERATE, BODIES[GENERATE]), []
    while len(joined(events)["ids"]) < 20:
        events.append(next(stream))
    gateway.process.terminate()
    assert ([event["error"]["code"] for event in stream], gateway.process.wait()) == (["restarting"], 0)
    wait_until(lambda: engine.held == 0)
    engine.hold_at = None
    assert whole(gateway.start().ask(GENERATE, BODIES[GENERATE])) == expected(engine, GENERATE)
    assert engine.generated == 60


def test_a_damaged_store_costs_the_sample_and_never_gives_a_wrong_answer(gateway, engine, threads, tmp_path):
    gateway.ask(CHAT, BODIES[CHAT], Idempotency_Key="whole")
    engine.hold_at = 20
    threads.submit(gateway.post, CHAT, BODIES[CHAT], Idempotency_Key="half")
    gateway.wait_for_durable(20)
    gateway.kill()
    engine.hold_at = None
    for pack in (tmp_path / "store").rglob("[!.]*"):
        if pack.is_file():
            pack.write_bytes(bytes(pack.stat().st_size))
    gateway.start()
    for key in ("whole", "half"):
        assert gateway.post(CHAT, BODIES[CHAT], Idempotency_Key=key).status_code in (200, 503)
        assert whole(gateway.ask(CHAT, BODIES[CHAT], Idempotency_Key=key)) == expected(engine, CHAT)


@pytest.mark.slow
@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
def test_a_stop_string_is_found_wherever_the_cut_falls(gateway, engine, route):
    text = expected(engine, route)["text"]
    stop = text[text.index("海", 6) - 1 :][:4]
    body = {**BODIES[route], "stop": [stop, "never"]}
    unbroken = joined(gateway.events(route, body))
    assert (unbroken["text"], unbroken["finish"]) == (text[: text.index(stop)], ["stop"])
    for cut, fault in itertools.product(range(len(unbroken["ids"]) - 8, len(unbroken["ids"]) - 1), ("reset", "abort")):
        engine.faults.append((fault, cut))
        assert joined(gateway.events(route, body)) == unbroken
    engine.faults.append(("reset", len(unbroken["ids"]) - 1))
    response = gateway.ask(route, body)
    assert (whole(response), response["choices"][0]["stop_reason"]) == (unbroken, stop)


def test_a_stream_moves_to_another_endpoint_with_the_same_model_only(serve, engine, stack, threads):
    other, wrong = stack.enter_context(StandInVllm()), stack.enter_context(StandInVllm())
    wrong.card["root"] = "/models/another"
    gateway = serve("--endpoint", engine.url, "--endpoint", wrong.url, "--endpoint", other.url)
    engine.faults.append(("reset", 25))
    assert joined(gateway.events(CHAT, BODIES[CHAT])) == expected(engine, CHAT)
    assert (engine.generated, wrong.generated, other.generated) == (25, 0, 35)


def test_tokens_that_a_healthy_server_keeps_failing_on_are_not_tried_for_ever(gateway, engine):
    engine.faults.extend([("abort", 10), *[500] * 6])
    assert [gateway.post(CHAT, BODIES[CHAT]).status_code for _ in range(2)] == [500, 500]
    assert whole(gateway.ask(CHAT, BODIES[CHAT])) == expected(engine, CHAT)
    assert [route for route, *_ in engine.requests] == [CHAT, *[GENERATE] * 6, CHAT]


def test_the_wait_for_an_engine_ends_and_loses_nothing(serve, engine, threads):
    gateway = serve("--endpoint", engine.url, "--server-wait", "0.5")
    engine.hold_at = 30
    engine.faults.append(("reset", 30))
    asked = threads.submit(gateway.post, COMPLETIONS, BODIES[COMPLETIONS])
    gateway.wait_for_durable(30)
    engine.is_down, engine.hold_at = True, None
    assert (asked.result().status_code, asked.result().json()["error"]["code"]) == (503, "engine_unreachable")
    engine.is_down = False
    assert whole(gateway.ask(COMPLETIONS, BODIES[COMPLETIONS])) == expected(engine, COMPLETIONS)
    assert engine.generated == 60


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [
        {"presence_penalty": 0.5},
        {"response_format": {"type": "json_object"}},
        {"seed": 7},
        {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
    ],
)
def test_what_cannot_be_continued_restarts_with_the_same_seed(gateway, engine, setting):
    body = {**BODIES[CHAT], "temperature": 1, **setting}
    engine.faults.extend([("reset", 10), ("abort", 10)])
    assert len(whole(gateway.ask(CHAT, body))["ids"]) == 60
    assert {(route, sent["seed"]) for route, sent, _ in engine.requests} == {(CHAT, engine.requests[0][1]["seed"])}
    assert gateway.metric("restarts_total") == 2
    assert gateway.log.read_text().count("favour short answers") == 1

    engine.faults.append(("reset", 10))
    *begun, last = gateway.events(CHAT, body)
    assert last["error"]["code"] == "stream_broken"
    assert joined(gateway.events(CHAT, body))["ids"][:10] == joined(begun)["ids"]


def test_a_grammar_that_the_server_adds_is_not_continued(gateway, engine):
    engine.faults.append(("reset", 10))
    response = gateway.ask(CHAT, {**BODIES[CHAT], "tools": [{"function": {"name": "f", "strict": True}}]})
    assert whole(response) == expected(engine, CHAT)
    assert [route for route, *_ in engine.requests] == [CHAT, CHAT]


def test_a_seed_continues_where_the_server_keys_its_noise_by_position(serve, stack):
    engine = stack.enter_context(StandInVllm(keyed_noise=True))
    gateway, body = serve("--endpoint", engine.url), {**BODIES[CHAT], "temperature": 1, "seed": 7}
    unbroken = joined(gateway.events(CHAT, body))
    engine.faults.append(("reset", 10))
    assert joined(gateway.events(CHAT, body)) == unbroken
    assert engine.generated == 120


def test_an_adapter_continues_up_to_its_parents_length(gateway, engine):
    engine.adapters = [{"id": "lora", "root": "/adapters/a", "parent": "tiny", "owned_by": "vllm"}]
    engine.faults.append(("reset", 10))
    assert joined(gateway.events(CHAT, {**BODIES[CHAT], "model": "lora"})) == expected(engine, CHAT)
    assert [route for route, *_ in engine.requests] == [CHAT, GENERATE]


@pytest.mark.parametrize("kind", [{"kind": "other"}, {"scale_out": False}])
def test_another_server_gets_its_requests_unchanged_and_whole_answers_kept(serve, stack, kind):
    engine = stack.enter_context(StandInVllm(**kind))
    gateway, body = serve("--endpoint", engine.url), {**BODIES[CHAT], "temperature": 0.7, "seed": 1, "own": [1]}
    first = gateway.ask(CHAT, body, Idempotency_Key="a")
    gateway.kill()
    assert gateway.log.read_text().count("only whole ones are kept") == 1
    gateway.start()
    assert gateway.ask(CHAT, body, Idempotency_Key="a") == first
    assert joined(gateway.events(CHAT, body, Idempotency_Key="a")) == whole(first)
    assert [sent for _, sent, _ in engine.requests] == [body]
