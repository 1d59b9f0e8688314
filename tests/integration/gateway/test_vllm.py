"""The gateway and the served engine on the real vLLM, through the official `openai` package."""

import asyncio
import json
import sys
from dataclasses import replace
from pathlib import Path

import httpx
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion

from prefix_ledger.engines import Request, open_engine
from prefix_ledger.jobs.generate.lifecycle import generate
from prefix_ledger.jobs.generate.settings import Job
from tests.support.engines.scripted_model import ANSWER, TOOL_CALL, write_scripted_model
from tests.support.engines.vllm_server import Vllm
from tests.support.jobs.engine_loop import assert_continues, resumed, run
from tests.support.jobs.generate_jobs import ThreadPool, read_lines
from tests.support.processes import kill_group, spawn, wait_until
from tests.support.services.gateway import joined
from tests.support.services.valve import Valve

pytestmark = pytest.mark.isolated

MESSAGES = [{"role": "user", "content": "hi"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
IN_A_CHARACTER, IN_A_TOOL_CALL = ANSWER.index(b"\xb5"), TOOL_CALL.index('ris"')
IDS = {"return_token_ids": True}
STOPPED = {"stop": ["STOP"], "extra_body": {"return_tokens_as_token_ids": True, **IDS}}
CHATS = {"answer": {}, "stop": STOPPED, "tool": {"tools": TOOLS}}
LONG = {"prompt": "hi", "temperature": 0, "max_tokens": 900, "repetition_penalty": 1.3, "logprobs": 0, **IDS}


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    parsers = "--enable-auto-tool-choice", "--tool-call-parser=hermes", "--reasoning-parser=qwen3"
    with Vllm(write_scripted_model(folder / "tiny"), folder / "log", "--served-model-name=tiny", *parsers) as server:
        yield server


@pytest.fixture
def valve(vllm, stack):
    return stack.enter_context(Valve(vllm.url))


@pytest.fixture
def gateway(serve, valve):
    return serve("--endpoint", valve.url)


def client(server, kind=openai.OpenAI):
    return kind(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def test_generate_takes_the_served_name_and_writes_the_servers_own_messages(vllm, url, tmp_path):
    asked = [{}, {"tools": TOOLS}, {"stop": ["STOP"]}, {"max_tokens": 3}]
    bodies = [{"model": "tiny", "messages": MESSAGES, "temperature": 0, **each} for each in asked]
    (prompts := tmp_path / "batch.jsonl").write_text("".join(json.dumps({"body": body}) + "\n" for body in bodies))
    job = Job(prompts, tmp_path / "out.jsonl", "tiny", store=str(tmp_path / "s"), endpoint=vllm.url)
    assert generate(replace(job, output_format="openai"), url, pool=ThreadPool(url)).cut_off == 1

    def said(completion):
        message, reason = completion.choices[0].message, completion.choices[0].finish_reason
        calls = [call.function for call in message.tool_calls or ()]
        return message.content, getattr(message, "reasoning", None), calls, reason

    ours = [said(ChatCompletion.model_validate(line["response"]["body"])) for line in read_lines(job.out)]
    with client(vllm) as opened:
        assert ours == [said(opened.chat.completions.create(**body)) for body in bodies]
    assert (ours[0][1], ours[1][2][0].name, ours[1][3]) == ("Let me see.", "weather", "tool_calls")


def essence(choice):
    """What two answers to one request have in common, which leaves out the ids of tool calls."""
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    assert all(call.id for call in message.tool_calls or ())
    tokens = [entry.token for entry in choice.logprobs.content]
    return message.role, message.content or None, message.reasoning, calls, choice.finish_reason, tokens


def chat(server, name, streamed):
    asked = {"model": "tiny", "messages": MESSAGES, "logprobs": True, "extra_body": IDS, **CHATS[name]}
    with client(server) as opened:
        if not streamed:
            response = opened.chat.completions.create(**asked)
            return essence(response.choices[0]), response.choices[0].token_ids, response.usage.completion_tokens
        state, ids = ChatCompletionStreamState(), []
        for chunk in opened.chat.completions.create(**asked, stream=True):
            ids += getattr(chunk.choices[0], "token_ids", None) or []
            state.handle_chunk(chunk)
        return essence(state.current_completion_snapshot.choices[0]), ids, len(ids)


@pytest.mark.parametrize("streamed", [True, False])
def test_a_chat_that_is_cut_is_what_vllm_itself_answers(vllm, gateway, valve, streamed):
    for name in CHATS:
        direct = chat(vllm, name, streamed)
        assert chat(gateway, name, streamed) == direct
        for cut in range(0, direct[2], 1 if streamed else 4):
            valve.cuts.append(("break", cut))
            assert chat(gateway, name, streamed) == direct, (name, cut)
    assert direct[0][3:5] == ([("weather", '{"city": "Paris"}')], "tool_calls")
    assert gateway.metric("restarts_total") == 0


def test_a_completion_and_generate_that_are_cut_are_what_vllm_itself_answers(vllm, gateway, valve):
    prompt = httpx.post(f"{vllm.url}/tokenize", json={"prompt": "<|answer|>"}).json()["tokens"]
    for route, body in [
        ("/v1/completions", {"prompt": "<|answer|>", "logprobs": 0, **IDS}),
        ("/v1/completions", {"prompt": prompt, "max_tokens": 50, "logprobs": 0, **IDS}),
        ("/v1/completions", {"prompt": prompt, "max_tokens": 50, "stop": "STOP", **IDS}),
        ("/inference/v1/generate", {"token_ids": prompt, "sampling_params": {"logprobs": 1, "stop": ["STOP"]}}),
    ]:
        direct = joined([httpx.post(vllm.url + route, json=body).json()])
        for cut in (None, 1, IN_A_CHARACTER, ANSWER.index("OP")):
            valve.cuts.extend([("break", cut)] * 2 * bool(cut))
            assert joined(gateway.events(route, body)) == direct, (body, cut)
            assert joined([gateway.ask(route, body)]) == direct, (body, cut)
            valve.cuts.clear()


@pytest.mark.parametrize(("name", "cut"), [("answer", IN_A_CHARACTER), ("tool", IN_A_TOOL_CALL)])
def test_the_client_and_the_gateway_are_killed_in_mid_call(vllm, gateway, valve, name, cut):
    asked = {"model": "tiny", "messages": MESSAGES, "logprobs": True, "extra_body": IDS, **CHATS[name]}
    script = (
        f"import openai; openai.OpenAI(base_url='{gateway.url}/v1', api_key='none').chat.completions.create(**{asked})"
    )
    direct = chat(vllm, name, True)
    for kills_gateway in (False, True):
        valve.cuts.append(("stall", cut))
        valve.tokens, valve.stopped_at = 0, []
        with spawn(sys.executable, "-c", script) as process:
            gateway.wait_for_durable(wait_until(lambda: valve.stopped_at)[0])
            kill_group(process)
        if kills_gateway:
            gateway.kill()
            gateway.start()
        wait_until(lambda: gateway.metric("running") == 0)
        assert (chat(gateway, name, True), valve.tokens) == (direct, direct[2])


def test_the_asyncio_client_gets_several_choices_and_structured_output(gateway):
    async def ask():
        async with client(gateway, openai.AsyncOpenAI) as opened:
            several = await opened.completions.create(model="tiny", prompt="hi", n=4, max_tokens=20)
            constrained = {"structured_outputs": {"choice": ["yes", "no"]}}
            chosen = await opened.completions.create(model="tiny", prompt="</think>hi", extra_body=constrained)
            with pytest.raises(openai.NotFoundError):
                await opened.completions.create(model="other", prompt="hi")
            with pytest.raises(openai.BadRequestError, match="max_model_len"):
                await opened.completions.create(model="tiny", prompt="hi", max_tokens=9000)
            return several, chosen

    several, chosen = asyncio.run(ask())
    assert (len({choice.text for choice in several.choices}), several.usage.completion_tokens) == (4, 80)
    assert chosen.choices[0].text in ("yes", "no")


@pytest.mark.parametrize("streamed", [False, True])
def test_responses_and_messages_are_replayed_as_vllm_sent_them(gateway, valve, streamed):
    bodies = {"/v1/responses": {"input": "hi"}, "/v1/messages": {"messages": MESSAGES, "max_tokens": 99}}

    def ask_both():
        asked = {"model": "tiny", "stream": streamed}
        return [gateway.post(route, body | asked, Idempotency_Key=route).text for route, body in bodies.items()]

    live = ask_both()
    gateway.kill()
    gateway.start()
    assert (ask_both(), len(valve.turns)) == (live, 2)
    assert all("Let me" in text and " goes." in text for text in live)


def test_previous_response_id_works_on_a_vllm_that_stores_no_response(vllm, gateway):
    asked = {"model": "tiny", "tools": [{"type": "function", "strict": False, **TOOLS[0]["function"]}]}
    with client(gateway) as opened, client(vllm) as direct:
        response, calls = opened.responses.create(**asked, input="hi"), 0
        with pytest.raises(openai.NotFoundError):
            direct.responses.create(**asked, input="more", previous_response_id=response.id)
        while (call := response.output[-1]).type == "function_call" and calls < 9:
            result = [{"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}]
            response = opened.responses.create(**asked, input=result, previous_response_id=response.id)
            calls += 1
    assert (calls, response.output_text[:7]) == (3, "The sea")  # the model counts the results in its prompt


def test_the_served_engine_continues_a_repetition_penalty_and_knows_that_a_seed_would_start_over(vllm):
    with open_engine(vllm.model, vllm.url) as engine:
        assert engine.continues == {"stop", "repetition_penalty"}
        request = Request("r", engine.tokenizer.encode("hi"), [], 30, repetition_penalty=1.5)
        whole = run(engine, request)
        assert whole.ids != run(engine, replace(request, repetition_penalty=1.0)).ids
        assert_continues(run(engine, resumed(request, whole, 7)), whole, 7, 1e-4)


def test_a_stream_outlasts_a_pause_and_the_death_of_vllm(vllm, serve, gateway, valve, threads):
    direct, wanted = joined([httpx.post(f"{vllm.url}/v1/completions", json=LONG, timeout=600).json()]), {}
    straight = serve("--endpoint", vllm.url, run="straight")

    def interrupted(interrupt):
        stream = straight.events("/v1/completions", LONG)
        first = next(stream)
        interrupt()
        result = joined([first, *stream])
        assert result.pop("logprobs") == pytest.approx(direct["logprobs"], abs=1e-4)
        assert result.items() <= direct.items()

    def pause():
        httpx.post(f"{vllm.url}/pause", timeout=600).raise_for_status()
        httpx.post(f"{vllm.url}/resume", timeout=600).raise_for_status()

    def die():
        vllm.kill()
        valve.released.set()
        vllm.start()

    interrupted(pause)
    assert straight.metric("engine_failures_total") == 1
    for name, cut in [("answer", IN_A_CHARACTER), ("tool", IN_A_TOOL_CALL)]:
        unbroken = chat(vllm, name, True)
        valve.cuts.append(("stall", cut))
        wanted[threads.submit(chat, gateway, name, True)] = unbroken
        wait_until(lambda: len(valve.stopped_at) == len(wanted))
    interrupted(die)
    assert [asked.result() for asked in wanted] == list(wanted.values())
    assert straight.metric("engine_failures_total") > 1
    assert straight.metric('tokens_total{source="generated"}') == 2 * LONG["max_tokens"]


def test_other_weights_at_the_same_path_get_no_saved_answer(vllm, gateway):
    asked = "/v1/completions", {**LONG, "max_tokens": 20}
    old = gateway.ask(*asked, Idempotency_Key="k")
    assert gateway.ask(*asked, Idempotency_Key="k") == old
    vllm.kill()
    write_scripted_model(Path(vllm.model), seed=1, spread=2)
    vllm.start()
    new = httpx.post(vllm.url + asked[0], json=asked[1], timeout=600).json()
    assert joined([gateway.ask(*asked, Idempotency_Key="k")])["ids"] == joined([new])["ids"] != joined([old])["ids"]
