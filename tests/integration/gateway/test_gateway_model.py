"""Saved work is given and continued only on the model that made it."""

import time

from tests.support.engines.stand_in_api import chat_body
from tests.support.engines.stand_in_vllm import CHAT, COMPLETIONS, greedy
from tests.support.processes import wait_until

BODY = {"prompt": "Once", "max_tokens": 30, "temperature": 0, "return_token_ids": True}


def ids(gateway, **headers):
    return gateway.ask(COMPLETIONS, BODY, **headers)["choices"][0]["token_ids"]


def test_scores_decide_within_rounding_and_another_models_work_waits_for_its_return(serve, engine, threads):
    gateway = serve("--endpoint", engine.url, starts=False).launch()
    ids(gateway)
    engine.hold_at = 10
    threads.submit(ids, gateway)
    gateway.wait_for_durable(10)
    gateway.kill()
    engine.hold_at, engine.weights = None, 1
    gateway.launch()
    assert [ids(gateway), ids(gateway)] == [greedy(b"Once", 30, weights=1)] * 2
    assert "because the server now has another model" in gateway.log.read_text()

    engine.weights, engine.rounding, engine.generated = 0, 0.06, 0
    engine.card["created"] = 7
    assert [ids(gateway), ids(gateway), engine.generated] == [greedy(b"Once", 30)] * 2 + [20]


def test_a_key_gets_no_answer_of_weights_that_were_swapped_under_a_running_gateway(gateway, engine):
    assert ids(gateway, Idempotency_Key="k") == greedy(b"Once", 30)
    engine.weights = 1
    assert [ids(gateway, Idempotency_Key="k") for _ in range(2)] == [greedy(b"Once", 30, weights=1)] * 2
    assert engine.generated == 60


def test_an_answer_is_never_spliced_when_the_server_comes_back_with_other_weights(gateway, engine, threads):
    engine.hold_at = 10
    engine.faults.extend([("reset", 10)] * 3)
    asked = [threads.submit(ids, gateway), threads.submit(ids, gateway, Idempotency_Key="k")]
    streamed = threads.submit(list, gateway.events(COMPLETIONS, BODY | {"prompt": "Twice"}))
    gateway.wait_for_durable(30)
    engine.weights, engine.hold_at = 1, None
    assert [each.result() for each in asked] == [greedy(b"Once", 30, weights=1)] * 2
    assert streamed.result()[-1]["error"]["code"] == "model_changed"


def test_a_trainers_answer_goes_on_under_the_weights_that_it_announces(gateway, engine, threads):
    gateway.ask("/ledger/weights", {"weight_version": 1})
    engine.hold_at = 10
    engine.faults.append(("reset", 10))
    asked = threads.submit(gateway.ask, COMPLETIONS, BODY)
    gateway.wait_for_durable(10)
    engine.weights = 1
    gateway.ask("/ledger/weights", {"weight_version": 2})
    engine.hold_at = None
    assert [span["end"] for span in asked.result()["choices"][0]["weight_versions"]] == [10, 30]


def test_without_scores_any_change_in_the_card_decides_but_a_clock_does_not(serve, api):
    gateway, card = serve("--endpoint", api.url), dict(api.card)

    def answer(key):
        listings = api.listings
        wait_until(lambda: gateway.ask(CHAT, chat_body("q"), Idempotency_Key=key) and api.listings > listings)
        return gateway.ask(CHAT, chat_body("q"), Idempotency_Key=key)["id"]

    answers = [answer("k")]
    for change in ({"created": 2}, {"revision": "b"}):
        api.card = card | change
        answers.append(answer("k"))
    assert len(set(answers)) == 3
    api.card = lambda: card | {"created": int(time.time()), "permission": [time.time()]}
    assert answer("k") == answer("k")
