"""Which request gets which sample: with and without a key, in a launch and across launches."""

import json
import signal
import subprocess
import sys

import pytest

from tests.support.engines.stand_in_vllm import CHAT, COMPLETIONS, greedy
from tests.support.processes import ROOT, kill_group, spawn_cli, wait_until
from tests.support.services.gateway import joined

pytestmark = pytest.mark.slow

BODY = {"prompt": "Once", "max_tokens": 30}

# A program that knows nothing of the ledger. It prints each answer, and then ends as its argument says.
AGENT = """
import asyncio, json, signal, sys, time, openai

async def sample(client):
    stream = await client.chat.completions.create(model="tiny", messages=messages, max_tokens=30, stream=True)
    return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])

async def eight():
    async with openai.AsyncOpenAI() as client:
        return await asyncio.gather(*(sample(client) for _ in range(8)))

signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
messages = [{"role": "user", "content": "hi"}]
samples = sorted(asyncio.run(eight()))
messages.append({"role": "user", "content": samples[0]})
reply = openai.OpenAI().chat.completions.create(model="tiny", messages=messages, max_tokens=30)
print(json.dumps([*samples, reply.choices[0].message.content]), flush=True)
time.sleep(600) if sys.argv[1] == "wait" else sys.exit(int(sys.argv[1]))
"""


def text(response):
    return response["choices"][0]["text"]


@pytest.fixture
def agent(url, tmp_path, stack):
    def start(ending, *options):
        command = ["serve", "--run=job", f"--store={tmp_path}/store", *options, "--", sys.executable, "-c", AGENT]
        env = {"PREFIX_LEDGER_URL": url, "OPENAI_API_KEY": None}
        return stack.enter_context(spawn_cli(*command, ending, env=env, cwd=ROOT, stdout=subprocess.PIPE))

    return start


def outcome(process):
    return json.loads(process.stdout.readline()), process.wait()


def test_a_killed_program_gets_the_same_samples_until_it_has_ended_well(agent, engine, sql, tmp_path):
    source = f"--endpoint={engine.url}", "--replay=all"
    engine.hold_at = 12
    killed = agent("0", *source)
    wait_until(lambda: sql.execute("SELECT sum(tokens) FROM ledger.calls").fetchone()[0] == 8 * 12)
    kill_group(killed)
    wait_until(lambda: engine.held == 0)
    engine.hold_at = None

    first, status = outcome(agent("137", *source))
    assert (len(set(first)), status, engine.generated) == (9, 137, 9 * 30)

    stopped = agent("wait", *source)
    assert json.loads(stopped.stdout.readline()) == first
    stopped.send_signal(signal.SIGTERM)
    assert stopped.wait() == 0

    assert outcome(agent("0", *source)) == (first, 0)
    assert engine.generated == 9 * 30
    assert sql.execute("SELECT * FROM ledger.violations").fetchall() == []
    assert not set(outcome(agent("0", *source))[0]) & set(first)


def test_replay_undelivered_and_fresh_with_an_engine_in_the_process(agent):
    first, _ = outcome(agent("137", "--model=synthetic"))
    second, _ = outcome(agent("137", "--model=synthetic", "--replay=undelivered"))
    assert len({*first, *second}) == 18
    assert outcome(agent("137", "--model=synthetic", "--replay=all"))[0] == first
    assert not set(outcome(agent("137", "--model=synthetic", "--replay=all", "--fresh"))[0]) & {*first, *second}


def test_standing_alone_a_delivered_sample_is_never_given_again(gateway):
    before = [text(gateway.ask(COMPLETIONS, BODY)) for _ in range(3)]
    gateway.kill()
    gateway.start()
    assert len({*before, *(text(gateway.ask(COMPLETIONS, BODY)) for _ in range(3))}) == 6
    assert gateway.query("SELECT max(launch) FROM ledger.events") == [(1,)]


def test_a_key_gets_one_answer_which_no_other_caller_or_body_gets(gateway, engine):
    first = gateway.ask(COMPLETIONS, BODY, Idempotency_Key="k", Authorization="Bearer a")
    gateway.kill()
    gateway.start()
    assert gateway.ask(COMPLETIONS, BODY, Idempotency_Key="k", Authorization="Bearer a") == first
    assert engine.generated == 30
    assert text(gateway.ask(COMPLETIONS, BODY, Idempotency_Key="k", Authorization="Bearer b")) != text(first)
    refused = gateway.post(COMPLETIONS, {**BODY, "prompt": "Twice"}, Idempotency_Key="k", Authorization="Bearer a")
    assert (refused.status_code, refused.json()["error"]["code"]) == (422, "idempotency_key_reused")


def test_a_second_asker_shares_a_keys_stream_and_another_gateway_waits_for_it(gateway, serve, engine, threads):
    other = serve("--endpoint", engine.url, "--shard", "second")
    engine.hold_at = 10
    first, second = (gateway.events(COMPLETIONS, BODY, Idempotency_Key="k") for _ in range(2))
    starts = [next(first)], [next(second)]
    assert gateway.post(COMPLETIONS, {**BODY, "max_tokens": 5}, Idempotency_Key="k").status_code == 422
    assert other.post(COMPLETIONS, BODY, Idempotency_Key="k").status_code == 409
    engine.hold_at = None
    texts = {joined([*start, *rest])["text"] for start, rest in zip(starts, (first, second), strict=True)}
    assert texts == {text(other.ask(COMPLETIONS, BODY, Idempotency_Key="k"))}
    assert engine.generated == 30


def test_an_unfinished_sample_waits_for_its_own_caller_and_model(gateway, engine, threads):
    engine.hold_at = 10
    threads.submit(gateway.post, COMPLETIONS, BODY, Authorization="Bearer a")
    gateway.wait_for_durable(10)
    for root, key, generated in [("other", "a", 30), ("tiny", "b", 30), ("tiny", "a", 20)]:
        gateway.kill()
        wait_until(lambda: engine.held == 0)
        engine.hold_at, engine.card["root"], engine.generated = None, f"/models/{root}", 0
        gateway.start().ask(COMPLETIONS, {"user": key, **BODY}, Authorization=f"Bearer {key}")
        assert engine.generated == generated


def test_each_choice_of_each_prompt_is_a_sample(gateway, engine):
    body = {"prompt": ["a", "bc"], "n": 2, "max_tokens": 5, "temperature": 0, "seed": 10, "return_token_ids": True}
    engine.faults.append(("reset", 2))
    response = gateway.ask(COMPLETIONS, body)
    wanted = [greedy(prompt, 5) for prompt in (b"a", b"a", b"bc", b"bc")]
    assert [(choice["index"], choice["token_ids"]) for choice in response["choices"]] == list(enumerate(wanted))
    assert response["usage"] == {"prompt_tokens": 3, "completion_tokens": 20, "total_tokens": 23}
    assert sorted(sent["seed"] for _, sent, _ in engine.requests[:4]) == [10, 10, 11, 11]

    *events, last = gateway.events(COMPLETIONS, {**body, "stream_options": {"include_usage": True}})
    assert [joined(e for e in events if e["choices"][0]["index"] == n)["ids"] for n in range(4)] == wanted
    assert (last["choices"], last["usage"]) == ([], response["usage"])

    engine.usage_details = {"prompt_tokens_details": {"cached_tokens": 1}, "completion_tokens_details": {"own": 2}}
    details = {"prompt_tokens_details": {"cached_tokens": 2}, "completion_tokens_details": {"own": 8}}
    assert gateway.ask(COMPLETIONS, body)["usage"] == response["usage"] | details


def test_what_was_not_asked_for_is_not_in_the_answer(gateway, engine):
    body = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 9}
    engine.faults.append(("reset", 4))
    for answer in (list(gateway.events(CHAT, body)), gateway.ask(CHAT, body)):
        assert "token_ids" not in json.dumps(answer)
        assert '"logprob"' not in json.dumps(answer)


def test_the_engine_in_the_process_continues_and_stops_as_if_unbroken(serve):
    gateway = serve("--model", "synthetic:0.01")
    body = {"prompt": "Once", "max_tokens": 16, "temperature": 0, "logprobs": 0, "return_token_ids": True}
    unbroken = joined(gateway.events(COMPLETIONS, body))
    stream = gateway.events(COMPLETIONS, body)
    next(stream)
    stream.close()
    wait_until(lambda: gateway.metric("running") == 0)
    assert joined(gateway.events(COMPLETIONS, body)) == unbroken
    assert gateway.metric('tokens_total{source="generated"}') == 32
    stop = unbroken["text"][20:32]
    assert text(gateway.ask(COMPLETIONS, {**body, "stop": stop})) == unbroken["text"].partition(stop)[0]
    for wrong in ({"presence_penalty": 1}, {"prompt": [10**6]}, {"temperature": -1}, {"top_k": "x"}, {"prompt": None}):
        assert gateway.post(COMPLETIONS, {**body, **wrong}).status_code == 400
    assert gateway.http.get("/v1/models").json()["data"][0]["id"] == "synthetic:0.01"
