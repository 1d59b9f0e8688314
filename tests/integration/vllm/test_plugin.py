"""The plug-in inside the real vLLM, with its V1 runner. Every expected answer is vLLM's own."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.engines.scripted_model import write_scripted_model
from tests.support.engines.vllm_plugin import (
    CHAT,
    COMPLETIONS,
    HEADER,
    OPTIONS,
    REQUESTS,
    RESPONSES,
    Answer,
    ask,
    chat,
    check_cuts,
    events_of,
    http,
    metric,
    post,
    responses,
    words,
)
from tests.support.engines.vllm_server import Vllm
from tests.support.processes import wait_until

pytestmark = pytest.mark.isolated

# vLLM imports this in its front end and its engine. A grammar that names a folder compiles once its file there is gone.
SLOW_GRAMMARS = """
import os, pathlib, time
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend

def compile_slowly(self, kind, grammar, original=XgrammarBackend.compile_grammar, **rest):
    if "WAIT" in grammar:
        (gate := pathlib.Path(grammar.partition("WAIT")[2], str(os.getpid()))).touch()
        while gate.exists():
            time.sleep(0.05)
    return original(self, kind, grammar, **rest)

if XgrammarBackend.compile_grammar.__name__ != "compile_slowly":
    XgrammarBackend.compile_grammar = compile_slowly
"""


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    model, store = write_scripted_model(folder / "tiny"), {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    (folder / "slow_grammars.py").write_text(SLOW_GRAMMARS)
    options = *OPTIONS, "--sse-keep-alive-interval=1", f"--reasoning-parser-plugin={folder}/slow_grammars.py"
    with Vllm(model, folder / "log", *options, plugin=True, env=store) as server:
        yield server.url


def test_the_plug_in_says_that_it_is_there(vllm):
    assert http.get(f"{vllm}/v1/prefix-ledger").json() == {"protocol": 1, "seed": False}


@pytest.mark.parametrize("name", REQUESTS)
def test_a_stream_that_is_cut_at_any_token_goes_on_as_vllms_own(vllm, name):
    route, body = REQUESTS[name]
    usage = {"stream_options": {"include_usage": True}} if "completions" in route else {}
    check_cuts(vllm, route, body | usage | {"stream": True})


@pytest.mark.parametrize("name", REQUESTS)
def test_a_whole_answer_that_is_cut_is_vllms_own(vllm, name):
    check_cuts(vllm, *REQUESTS[name], step=5)


def test_responses_give_the_saved_tokens_log_probabilities(vllm):
    whole = check_cuts(vllm, *responses(include=["message.output_text.logprobs"]), step=5)
    assert json.loads(whole.text)["output"][-1]["content"][0]["logprobs"]


@pytest.mark.parametrize(
    ("name", "setting"),
    [("thinking_budget", "thinking_token_budget"), ("stop_string_and_min_tokens", "min_tokens")]
    + [(name, name) for name in REQUESTS if name.endswith("penalty") or name in ("bad_words", "min_tokens")],
)
def test_each_setting_changes_the_answer_that_it_is_tried_on(vllm, name, setting):
    route, body = REQUESTS[name]
    without = {key: value for key, value in body.items() if key != setting}
    assert ask(vllm, route, body).ids != ask(vllm, route, without).ids


def test_saved_tokens_that_are_still_in_the_prefix_cache_do_not_fail_the_engine(vllm):
    route, body = words(max_tokens=300, frequency_penalty=0.1)
    whole, hits = ask(vllm, route, body), metric(vllm, "prefix_cache_hits_total")
    assert ask(vllm, route, body, **whole.saved(290)).text == whole.text
    assert metric(vllm, "prefix_cache_hits_total") - hits > len(whole.records[0]["prompt"])


def test_the_saved_prompt_takes_the_place_of_the_rendered_one(vllm):
    whole = ask(vllm, *chat())
    rest = ask(vllm, *chat("at random"), **whole.saved(0))
    assert (rest.records[0]["prompt"], rest.ids) == (whole.records[0]["prompt"], whole.ids)


def test_a_seed_that_cannot_resume_does_not_draw_its_first_noise_again(vllm):
    # These are all equally likely, so the noise alone picks each token.
    route, body = words(temperature=1, seed=7, max_tokens=24, allowed_token_ids=list(range(90)))
    whole = ask(vllm, route, body)
    rests = [ask(vllm, route, body, **whole.saved(12)).ids for _ in range(2)]
    assert rests[0] == rests[1]
    assert sum(new == old for new, old in zip(rests[0], whole.ids, strict=False)) < 4


def test_responses_and_messages_have_ids_of_their_own_for_each_name(vllm):
    for name, found in [("responses_tool", ("output", "call_id")), ("messages_tool", ("content", "id"))]:
        replies = [json.loads(ask(vllm, *REQUESTS[name], name=each).text) for each in "ab"]
        assert len({each for reply in replies for each in (reply["id"], reply[found[0]][-1][found[1]])}) == 4


def test_the_responses_store_has_the_ids_that_the_client_saw(vllm):
    route, body = REQUESTS["responses_tool"]
    reply = json.loads(ask(vllm, route, body, **ask(vllm, route, body).saved(4)).text)
    assert http.get(f"{vllm}{RESPONSES}/{reply['id']}").json()["output"] == reply["output"]


def test_a_callers_own_ids_are_left_alone(vllm):
    own = "0123456789abcdef"
    reply = json.loads(ask(vllm, *responses(request_id=own, metadata={"id": own[::-1]})).text)
    assert (reply["id"], reply["metadata"]) == (own, {"id": own[::-1]})


def refusal(vllm, route, body, saved):
    """The message of a 400 that came before the engine saw the request."""
    before = metric(vllm, "prefix_cache_queries_total")
    response = post(vllm, route, body, saved)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "prefix_ledger"), response.text
    assert metric(vllm, "prefix_cache_queries_total") == before
    return response.json()["error"]["message"]


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("name", ["grammar_schema", "responses_grammar", "messages_grammar"])
def test_a_bad_id_or_a_prefix_that_the_grammar_rejects_gets_a_400(vllm, name, streamed):
    route, body = REQUESTS[name]
    body, whole = body | {"stream": streamed}, ask(vllm, route, body)

    def with_last(token):
        return refusal(vllm, route, body, whole.saved(7) | {"ids": [*whole.ids[:6], token]})

    for token in (-1, 10**6, 10**30):
        assert "not in this model's vocabulary" in with_last(token)
    for token in ("7", 1.5, True, None):
        assert "`prefix_ledger.ids.6`" in with_last(token)
    assert "rejects the saved token at position 6" in with_last(whole.ids[1])
    assert "a token that ends it" in refusal(vllm, route, body, whole.saved(len(whole.ids)))
    assert ask(vllm, route, body, **whole.saved(7)).ids == whole.ids[7:]


@pytest.mark.parametrize(
    ("asked", "saved", "cause"),
    [
        (chat(), {"ids": [1]}, "one log-probability for each id"),
        (chat(), [], "valid dictionary"),
        (chat(), {"prompt": [10**6]}, "prompt has an id"),
        (chat(), {"prompt": [1] * 1024}, "fills the model's context"),
        (chat(max_tokens=2), {"ids": [1, 2], "logprobs": [0, 0]}, "already as long"),
        (chat(n=2, temperature=1), {}, "several choices"),
        (chat(logprobs=True, top_logprobs=2), {}, "other tokens' log-probabilities"),
        (chat(prompt_logprobs=0), {}, "prompt's log-probabilities"),
        (chat(echo=True), {}, "`echo`"),
        (responses(background=True), {}, "`background`"),
        ((COMPLETIONS, {"prompt": ["a", "b"], "stream": True}), {}, "several choices or prompts"),
    ],
)
def test_what_cannot_be_continued_is_refused_with_its_cause(vllm, asked, saved, cause):
    assert cause in refusal(vllm, *asked, saved)


def test_a_prefix_with_a_stop_string_is_refused(vllm):
    response = post(vllm, *chat(stop=["sea"], stream=True), ask(vllm, *chat()).saved(8))
    assert (response.status_code, response.json()["error"]["param"]) == (400, "prefix_ledger")


def test_vllms_own_errors_pass_as_they_are(vllm):
    for route, body in [chat(model="other"), chat(max_tokens=5000), chat(structured_outputs={"regex": "("})]:
        own, ours = http.post(vllm + route, json=body), post(vllm, route, body, {})
        assert (ours.status_code, ours.json()["error"]["type"]) == (own.status_code, own.json()["error"]["type"])
        assert own.status_code in (400, 404) and ours.json()["error"]["param"] != "prefix_ledger"


def test_a_request_without_the_header_cannot_bring_saved_tokens(vllm):
    route, body = chat(vllm_xargs={"prefix_ledger_saved_ids": [10**6]}, prefix_ledger={"ids": [5], "logprobs": [0]})
    assert http.post(vllm + route, json=body).json()["choices"][0]["token_ids"] == ask(vllm, *chat()).ids


def test_a_grammar_that_is_compiling_holds_up_no_other_request(vllm, tmp_path):
    route, body = words(structured_outputs={"regex": f"abc|WAIT{tmp_path}"})
    opening = ask(vllm, *words(structured_outputs={"choice": ["abc"]})).saved(2)
    with ThreadPoolExecutor() as pool:
        continued = pool.submit(ask, vllm, route, body, **opening)
        for _ in ("the front end", "the engine"):
            wait_until(lambda: any(tmp_path.iterdir()))
            try:
                assert http.post(vllm + CHAT, json=words()[1], timeout=60).status_code == 200
                assert not continued.done()
            finally:
                next(tmp_path.iterdir()).unlink()
    assert opening["ids"] + continued.result().ids == ask(vllm, *words(structured_outputs={"choice": ["abc"]})).ids


def test_a_pause_ends_the_records_with_an_abort_and_the_responses_stream_goes_on(vllm):
    route, body = responses(input="at random", max_output_tokens=900, stream=True)
    records = []
    with http.stream(
        "POST", vllm + route, json=body | {"prefix_ledger": {"name": "p", "created": 1}}, headers=HEADER
    ) as stream:
        for line in stream.iter_lines():
            records += events_of(line)
            if line and len(records) == 3:
                http.post(f"{vllm}/pause?mode=abort").raise_for_status()
    http.post(f"{vllm}/resume").raise_for_status()
    first = Answer(records)
    assert (records[-1]["finish_reason"], records[-1]["text"]) == ("abort", "")
    rest = ask(vllm, route, body, **first.saved(len(first.ids)), name="p", created=1, repeat=False)
    assert first.text + rest.text == ask(vllm, route, body, name="p", created=1).text


@pytest.mark.parametrize("streamed", [True, False])
def test_a_client_that_leaves_stops_the_engine(vllm, streamed):
    route, body = words(max_tokens=950, stream=streamed, prefix_ledger={})
    before = metric(vllm, "generation_tokens_total")
    with http.stream("POST", vllm + route, json=body, headers=HEADER) as stream:
        next(stream.iter_lines())
    wait_until(lambda: metric(vllm, "num_requests_running") == 0)
    assert metric(vllm, "generation_tokens_total") - before < 950
