"""The vLLM and SGLang engines, and what all served engines share, against stand-in servers."""

import json
import sys
import traceback
from dataclasses import replace
from pathlib import Path

import pytest

from prefix_ledger.core.errors import EngineFault, LedgerError, Unreachable, UsageError
from prefix_ledger.engines import Request, open_engine, open_tokenizer
from tests.support.engines.stand_in_servers import (
    CONTEXT,
    EOS,
    IncrementalSglangStandIn,
    SglangStandIn,
    VllmStandIn,
    continuation,
)
from tests.support.jobs.engine_loop import Result, assert_continues, drive, resumed, run
from tests.support.processes import free_port, wait_until
from tests.support.processes import run as run_process

pytestmark = pytest.mark.peers

KEY_VARIABLE = "PREFIX_LEDGER_ENGINE_API_KEY"
REQUEST = Request("r", [201, 202, 203], [], 400)


def expected(request):
    ids, logprobs = map(list, zip(*continuation(request.prompt, request.remaining), strict=True))
    return Result(ids, logprobs, *(("stop", EOS) if ids[-1] == EOS else ("length", None)))


WHOLE = expected(REQUEST)


@pytest.fixture(params=[VllmStandIn, SglangStandIn, IncrementalSglangStandIn])
def server(request, tmp_path):
    with request.param(tmp_path) as server:
        yield server


@pytest.fixture
def vllm(tmp_path):
    with VllmStandIn(tmp_path) as server:
        yield server


@pytest.fixture
def engine(server):
    with open_engine(server.model, server.url, capacity=3, retries=2, backoff=0.001) as engine:
        yield engine


def run_to_failure(engine, kind):
    """What arrived before the error, and all that the error shows."""
    result = Result()
    engine.add(REQUEST)
    with pytest.raises(kind) as caught:
        while engine.active:
            for output in engine.step():
                result.take(output)
    assert (result.finish_reason, engine.active) == (None, 0)
    return result, "".join(traceback.format_exception(caught.value))


def test_calls_stream_to_their_end_and_resume_from_any_prefix(engine, server):
    assert WHOLE.finish_reason == "stop"
    assert len(WHOLE.ids) > 20
    cuts = [0, 1, 7, len(WHOLE.ids) - 1, len(WHOLE.ids)]
    short = replace(REQUEST, remaining=5)
    results = drive(engine, [short, *(resumed(REQUEST, WHOLE, cut) for cut in cuts)])
    for cut in cuts:
        assert_continues(results[f"r@{cut}"], WHOLE, cut)
    assert results["r"] == expected(short)
    assert len(server.requests) == 5, "a terminal prefix needs no request"


def test_every_kind_of_interruption_continues_from_the_prefix(engine, server):
    faults = [("reset", 1), 503, ("abort", 2), 429, ("torn", 1), ("end", 1), ("abort", 0), ("error", 1), ("cap", 1)]
    server.faults.extend(faults)
    assert run(engine, REQUEST) == WHOLE
    sent = [server.read(body)[:2] for body in server.requests]
    assert sent == [(REQUEST.prompt + WHOLE.ids[:cut], 400 - cut) for cut in (0, 1, 1, 4, 4, 5, 6, 6, 7, 10)]


def test_a_silent_server_is_asked_again(vllm):
    vllm.faults.append(("hang", 2))
    with open_engine(vllm.model, vllm.url, timeout=0.5, backoff=0.001) as engine:
        assert run(engine, REQUEST) == WHOLE


def test_when_retries_run_out_the_tokens_so_far_come_first_and_can_be_continued(engine, server):
    server.faults.extend([("abort", 2), ("abort", 0), ("end", 0)])
    partial, _ = run_to_failure(engine, Unreachable)
    assert (partial.ids, len(server.requests)) == (WHOLE.ids[:3], 3)
    assert_continues(run(engine, resumed(REQUEST, WHOLE, 3)), WHOLE, 3)


@pytest.mark.parametrize("fault", [400, 422, ("refuse", 1)])
def test_a_refusal_is_not_retried_and_does_not_quote_the_prompt(engine, server, fault):
    server.faults.append(fault)
    _, shown = run_to_failure(engine, UsageError)
    assert "refused a request with HTTP 4" in shown
    assert "201, 202" not in shown
    assert len(server.requests) == 1


@pytest.mark.parametrize(("fault", "cause"), [(("no_logprobs", 1), "log-probability"), (("truncate", 0), "read 2")])
def test_a_reply_that_cannot_be_trusted_fails_closed(engine, server, fault, cause):
    server.faults.append(fault)
    partial, shown = run_to_failure(engine, LedgerError)
    assert cause in shown
    assert partial.ids == WHOLE.ids[: fault[1]]


def test_a_server_that_comes_back_with_another_model_is_refused(engine, server):
    server.faults.append(("reset", 1))
    if server.kind == "vllm":
        server.card["root"] = "another/model"
    server.pages["/model_info"] = {"model_path": "another/model"}
    assert "another model" in run_to_failure(engine, LedgerError)[1]


def test_a_server_that_comes_back_with_other_weights_at_the_same_path_is_not_continued_on(engine, server):
    server.faults.append(("reset", 2))
    server.weights = 1
    assert "another model" in run_to_failure(engine, LedgerError)[1]
    assert len(server.requests) == 1


def test_a_stop_token_that_only_the_server_knows_ends_the_call(engine, server):
    server.stop_ids = {WHOLE.ids[0]}
    assert run(engine, REQUEST) == Result(WHOLE.ids[:1], WHOLE.logprobs[:1], "stop", WHOLE.ids[0])


def test_the_budget_is_clipped_to_the_context(engine):
    assert engine.tokenizer.context_length in (CONTEXT, CONTEXT - 6)
    result = run(engine, replace(REQUEST, prompt=[5] * (engine.tokenizer.context_length - 1)))
    assert len(result.ids) == 1


def test_the_servers_defaults_are_overridden_and_noise_is_not_repeated(engine, server):
    server.faults.append(("abort", 1))
    run(engine, replace(REQUEST, temperature=0.7))
    first, second = (server.read(body)[2] for body in server.requests)
    plain = {"temperature": 0.7, "top_k": -1, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0}
    assert plain.items() <= first.items()
    seed = "seed" if server.kind == "vllm" else "sampling_seed"
    assert first[seed] != second[seed]
    assert "seed" not in engine.continues


def test_a_call_keeps_its_seed_where_the_server_then_resumes_exactly(vllm):
    vllm.keyed_noise = True
    vllm.faults.append(("abort", 1))
    with open_engine(vllm.model, vllm.url, backoff=0.001) as engine:
        run(engine, replace(REQUEST, temperature=0.7, seed=5))
        assert "seed" in engine.continues
    assert [body["seed"] for body in vllm.requests] == [5, 5]


def test_a_repetition_penalty_continues_except_on_sglang(engine, server):
    server.faults.append(("abort", 1))
    assert run(engine, replace(REQUEST, repetition_penalty=1.2)) == WHOLE
    continues = server.kind == "vllm"
    assert ("repetition_penalty" in engine.continues) == continues
    assert server.read(server.requests[1])[0] == REQUEST.prompt + WHOLE.ids[:continues]


@pytest.mark.parametrize(
    ("info", "usable"),
    [
        ({"max_req_input_len": CONTEXT - 6}, CONTEXT - 6),
        ({"max_req_input_len": 100}, 100),
        (
            {"speculative_algorithm": "EAGLE3", "speculative_num_draft_tokens": 8}
            | {"speculative_eagle_topk": 4, "speculative_num_steps": 5},
            CONTEXT - 21,
        ),
    ],
)
def test_sglangs_context_allows_for_its_pool_and_its_drafts(tmp_path, info, usable):
    with SglangStandIn(tmp_path) as server:
        server.pages["/server_info"] = info
        with open_tokenizer(server.model, server.url) as tokenizer:
            assert tokenizer.context_length == usable


def test_sglangs_stop_for_a_nan_is_a_fault(tmp_path):
    with SglangStandIn(tmp_path) as server, open_engine(server.model, server.url) as engine:
        server.matched = "NaN happened"
        assert "NaN" in run_to_failure(engine, EngineFault)[1]


def test_a_served_model_with_custom_code_needs_only_its_tokenizer(vllm):
    config = {"model_type": "own", "eos_token_id": EOS, "auto_map": {"AutoConfig": "own.Config"}}
    Path(vllm.model, "config.json").write_text(json.dumps(config))
    Path(vllm.model, "own.py").write_text("raise SystemExit('custom code must not run')")
    with open_engine(vllm.model, vllm.url) as engine:
        assert engine.tokenizer.encode("Hi")
        assert run(engine, REQUEST) == WHOLE


def test_a_cancelled_call_says_no_more_and_gives_up_its_place(vllm):
    vllm.faults.append(("hang", 2))
    with open_engine(vllm.model, vllm.url, capacity=1) as engine:
        engine.add(REQUEST)
        wait_until(lambda: vllm.requests)
        engine.cancel("r")
        assert engine.step() == []
        assert run(engine, REQUEST) == WHOLE


def test_the_tokenizer_is_local_and_the_identity_is_the_servers(engine, server):
    with open_tokenizer(server.model, server.url + "/v1/") as tokenizer:
        assert tokenizer.identity == engine.identity == f"{server.kind}:{server.model}"
        ids = tokenizer.encode([{"role": "user", "content": "海"}])
        assert tokenizer.decode([*ids, EOS]).endswith("海\nassistant:")


def test_a_served_engine_needs_no_torch(vllm):
    script = (
        "import sys; sys.modules['torch'] = None; from prefix_ledger.engines import open_engine; "
        "print(open_engine(*sys.argv[1:]).tokenizer.encode([{'role': 'user', 'content': 'Hi'}]))"
    )
    done = run_process(sys.executable, "-c", script, vllm.model, vllm.url)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("[")


def test_a_model_is_found_under_an_alias_but_another_is_refused(vllm):
    vllm.card.update(id="policy", root="/models/tiny")
    with open_engine(vllm.model, vllm.url) as engine:
        assert run(engine, REQUEST) == WHOLE
    with pytest.raises(UsageError, match=r"no model 'other'.*policy"):
        open_engine("other", vllm.url)


def test_a_server_that_does_not_say_its_kind_can_be_named(vllm):
    vllm.card["owned_by"] = "gateway"
    with pytest.raises(UsageError, match="Name one of vllm, sglang, llamacpp"):
        open_engine(vllm.model, vllm.url)
    with pytest.raises(UsageError, match="must be one of"):
        open_engine(vllm.model, vllm.url, kind="other")
    with open_engine(vllm.model, vllm.url, kind="sglang") as engine:
        assert "kind of server" in run_to_failure(engine, UsageError)[1]
    with open_engine(vllm.model, vllm.url, kind="vllm") as engine:
        assert run(engine, REQUEST) == WHOLE


def test_the_api_key_is_sent_and_never_shown(vllm, monkeypatch):
    vllm.key = "right"
    for wrong in ("hunter2", "hunter2\nX: y", "hunter2é"):
        monkeypatch.setenv(KEY_VARIABLE, wrong)
        with pytest.raises(UsageError, match=KEY_VARIABLE) as caught:
            open_engine(vllm.model, vllm.url)
        assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    monkeypatch.setenv(KEY_VARIABLE, "right\n")
    with open_engine(vllm.model, vllm.url) as engine:
        assert run(engine, REQUEST) == WHOLE


@pytest.mark.parametrize("form", ["{}", "ftp://{}", "http://me:hunter2@{}", "http://{}?key=hunter2", "http://[", ""])
def test_a_bad_url_is_refused_without_being_shown(vllm, form):
    with pytest.raises(UsageError, match="endpoint") as caught:
        open_engine(vllm.model, form.format(vllm.url.removeprefix("http://")))
    assert "hunter2" not in str(caught.value)


def test_a_server_that_was_never_there_is_given_up_soon():
    with pytest.raises(Unreachable, match="failed 4 times"):
        open_engine("model", f"http://127.0.0.1:{free_port()}", backoff=0.001)
