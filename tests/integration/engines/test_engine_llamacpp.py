"""The llama.cpp engine against a real llama-server."""

import math
from dataclasses import replace

import pytest

from prefix_ledger.core.errors import Unreachable, UsageError
from prefix_ledger.engines import Request, open_engine
from tests.support.engines.llama_server import CONTEXT, END_OF_TURN, EOS, FIRST_BYTE, LlamaServer, write_model
from tests.support.jobs.engine_loop import Result, assert_continues, drive, resumed, run

pytestmark = pytest.mark.peers

TOLERANCE = 1e-3
LEAD_BYTES = range(FIRST_BYTE + 0xC0, FIRST_BYTE + 0xF8)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    # Defaults that would change even greedy output, were they left in force.
    with LlamaServer(tmp_path_factory.mktemp("llama"), "--repeat-penalty", 2, "--top-k", 1) as server:
        yield server


@pytest.fixture
def engine(server):
    with open_engine(server.model, server.url, retries=200, backoff=0.02) as engine:
        yield engine


def request_for(engine, text, tokens):
    return Request(text, engine.tokenizer.encode(text), [], tokens)


def ask(engine, prompt, **settings):
    body = engine.tokenizer._body(prompt, temperature=0, cache_prompt=False, **settings)
    return engine.tokenizer.connection.ask("/completion", body)


def distribution(engine, context):
    reply = ask(engine, context, n_predict=1, n_probs=1000, logit_bias=[[EOS, 1000]])
    return {entry["id"]: entry["logprob"] for entry in reply["completion_probabilities"][0]["top_logprobs"]}


def test_the_server_describes_itself_and_tokenizes(engine):
    tokenizer = engine.tokenizer
    assert engine.identity.startswith("llamacpp:tiny.gguf:")
    assert (engine.capacity, tokenizer.context_length, tokenizer.eos_ids) == (2, CONTEXT, {EOS, END_OF_TURN})
    assert tokenizer.decode([*tokenizer.encode("a 海")[1:], EOS]).strip() == "a 海"
    assert END_OF_TURN in tokenizer.encode([{"role": "user", "content": "hi"}])
    with pytest.raises(UsageError, match="template could not be applied") as caught:
        tokenizer.encode([{"role": "critic", "content": "secret"}])
    assert "secret" not in str(caught.value)


def test_no_token_or_log_probability_is_lost_inside_a_character(engine):
    request = request_for(engine, "hello", 40)
    result = run(engine, request)
    assert sum(token in LEAD_BYTES for token in result.ids) > 2
    assert result.ids == ask(engine, request.prompt, n_predict=40, return_tokens=True)["tokens"]
    for position, (token, logprob) in enumerate(zip(result.ids, result.logprobs, strict=True)):
        logprobs = distribution(engine, request.prompt + result.ids[:position])
        assert token == max(logprobs, key=logprobs.get)
        assert logprob == pytest.approx(logprobs[token], abs=TOLERANCE)


def test_greedy_resumes_from_any_prefix(engine):
    request = request_for(engine, "hello", 16)
    whole = run(engine, request)
    results = drive(engine, [resumed(request, whole, cut) for cut in range(17)])
    for cut in range(17):
        assert_continues(results[f"hello@{cut}"], whole, cut, TOLERANCE)


def test_sampling_is_untruncated_and_fair_to_unfinished_characters(engine):
    request = replace(request_for(engine, "hello", 1), temperature=2.0)
    logprobs = distribution(engine, request.prompt)
    results = drive(engine, [replace(request, key=str(seed), seed=seed) for seed in range(200)]).values()
    weights = {token: math.exp(logprob / 2) for token, logprob in logprobs.items()}
    share = sum(weights[token] for token in LEAD_BYTES) / sum(weights.values())
    assert sum(result.ids[0] in LEAD_BYTES for result in results) / 200 == pytest.approx(share, rel=0.4)
    assert len({result.ids[0] for result in results}) > 40
    for result in results:
        assert result.logprobs == pytest.approx([logprobs[result.ids[0]]], abs=TOLERANCE)


def test_each_end_of_sequence_token_is_part_of_the_output(engine):
    request = replace(request_for(engine, "hello", 1500), temperature=50.0)
    reasons = set()
    for seed in range(20):
        result = run(engine, replace(request, seed=seed))
        assert (result.finish_reason, result.stop_reason) == ("stop", result.ids[-1])
        reasons.add(result.stop_reason)
        if reasons == {EOS, END_OF_TURN}:
            break
    assert reasons == {EOS, END_OF_TURN}


def test_a_call_ends_where_the_context_does(engine):
    result = run(engine, Request("long", [270] * (CONTEXT - 3), [], 100))
    assert (len(result.ids), result.finish_reason) == (3, "length")


def test_a_call_survives_the_server_being_killed_twice(engine, server):
    request = request_for(engine, "hello", 300)
    whole = run(engine, request)
    result, kills = Result(), 0
    engine.add(request)
    while engine.active:
        for output in engine.step():
            result.take(output)
        if kills < 2 and len(result.ids) > 10 * (kills + 1):
            server.kill()
            for output in engine.step():
                result.take(output)
            assert result.finish_reason is None
            server.start()
            kills += 1
    assert kills == 2
    assert_continues(result, whole, tolerance=TOLERANCE)


def test_a_server_that_stays_down_is_unreachable(server):
    with open_engine(server.model, server.url, retries=1, backoff=0.001) as engine:
        request = request_for(engine, "hello", 5)
        server.kill()
        try:
            with pytest.raises(Unreachable):
                run(engine, request)
        finally:
            server.start()


def test_a_router_serves_the_model_that_is_named_also_after_a_restart(tmp_path, engine):
    write_model(tmp_path / "other.gguf")
    request = request_for(engine, "hello", 12)
    with LlamaServer(tmp_path, router=True) as router, open_engine("tiny", router.url) as routed:
        assert routed.identity == engine.identity.replace("tiny.gguf", "tiny")
        assert routed.tokenizer.encode([{"role": "user", "content": "hi"}])
        assert routed.tokenizer.decode(routed.tokenizer.encode("a")[1:]).strip() == "a"
        assert run(routed, request).ids == run(engine, request).ids
        router.kill()
        router.start()
        routed.tokenizer.connection.run(routed.tokenizer._check_unchanged())
