"""A client of the vLLM plug-in's protocol, the requests to try on the scripted model, and the check of each cut."""

import itertools
import json
import re
from dataclasses import dataclass

import httpx
import pytest

CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/inference/v1/generate"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HEADER = {"X-Prefix-Ledger-Protocol": "1"}
http = httpx.Client(timeout=600, limits=httpx.Limits(max_keepalive_connections=0))
OPTIONS = (
    *("--served-model-name=tiny", "--enable-auto-tool-choice", "--tool-call-parser=hermes", "--reasoning-parser=qwen3"),
    "--block-size=32",
    '--structured-outputs-config={"backend": "xgrammar", "disable_any_whitespace": true}',
    '--reasoning-config={"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"}',
)

SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": ["x", " w3"]}, "b": {"type": "boolean"}},
    "required": ["a", "b"],
    "additionalProperties": False,
}
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
_CHAT_TOOL = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
_STRICT_TOOL = {"type": "function", "function": _CHAT_TOOL["function"] | {"strict": True}}
_RESPONSES_TOOLS = [{"type": "function", "name": "weather", "parameters": CITY}]
_MESSAGES_TOOLS = [{"name": "weather", "input_schema": CITY}]


def chat(text="hi", **settings):
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 64, "return_token_ids": True}
    return CHAT, {"model": "tiny", "temperature": 0} | body | settings


def words(**settings):
    """The model repeats itself at once, so a penalty that forgot the saved tokens would change the answer."""
    return chat("at random", **{"max_tokens": 10} | settings)


def responses(**settings):
    return RESPONSES, {"model": "tiny", "input": "hi", "temperature": 0, "max_output_tokens": 64} | settings


def messages(**settings):
    body = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 64}
    return MESSAGES, {"model": "tiny", "temperature": 0} | body | settings


REQUESTS = {
    "reasoning": chat(logprobs=True),
    "stop_string": chat(stop=["STOP"]),
    "stop_string_and_min_tokens": chat(stop=["sea", "STOP"], min_tokens=8),
    "thinking_budget": chat(thinking_token_budget=1),
    "tool": chat(tools=[_CHAT_TOOL]),
    "frequency_penalty": words(frequency_penalty=0.3),
    "presence_penalty": words(presence_penalty=1.0),
    "repetition_penalty": words(repetition_penalty=1.5),
    "bad_words": chat(bad_words=["!!!"], logit_bias={"0": 100}, max_tokens=8),
    "min_tokens": chat(min_tokens=21, max_tokens=24),
    "grammar_schema": chat(response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}),
    "grammar_regex": words(structured_outputs={"regex": "a[bc]{3}( w[0-9]){3}z"}),
    "grammar_ebnf": words(structured_outputs={"grammar": 'root ::= "(" "a" "b" ")" "c"'}),
    "grammar_choice": words(structured_outputs={"choice": ["yes", "never"]}),
    "grammar_forced_tool": chat(tools=[_CHAT_TOOL], tool_choice={"type": "function", "function": {"name": "weather"}}),
    "grammar_required_tool": chat(tools=[_CHAT_TOOL], tool_choice="required"),
    "grammar_strict_tool": chat(tools=[_STRICT_TOOL]),
    "completion": (
        COMPLETIONS,
        {"model": "tiny", "prompt": "<|answer|>", "temperature": 0, "logprobs": 0, "stop": ["STOP"], "max_tokens": 64},
    ),
    "token_route": (
        GENERATE,
        {"token_ids": [5, 6], "sampling_params": {"temperature": 0, "max_tokens": 8, "frequency_penalty": 0.5}},
    ),
    "responses_text": responses(),
    "responses_tool": responses(tools=_RESPONSES_TOOLS),
    "responses_grammar": responses(text={"format": {"type": "json_schema", "name": "s", "schema": SCHEMA}}),
    "messages_text": messages(stop_sequences=["STOP"]),
    "messages_tool": messages(tools=_MESSAGES_TOOLS),
    "messages_grammar": messages(output_config={"format": {"type": "json_schema", "schema": SCHEMA}}),
}


def post(url, route, body, saved):
    return http.post(url + route, json=body | {"prefix_ledger": saved}, headers=HEADER)


def events_of(text):
    return [json.loads(line[5:]) for line in text.split("\n") if line.startswith("data: {")]


@dataclass
class Answer:
    records: list

    def __getattr__(self, name):
        """`ids` and `logprobs`, joined over the records."""
        return [item for record in self.records for item in record[name]]

    @property
    def text(self):
        return "".join(record["text"] for record in self.records)

    def saved(self, count):
        return {"ids": self.ids[:count], "logprobs": self.logprobs[:count], "prompt": self.records[0]["prompt"]}


def ask(url, route, body, **saved):
    response = post(url, route, body, {"name": "rollout-1", "created": 1700000000} | saved)
    assert (response.status_code, response.headers.get("X-Prefix-Ledger-Protocol")) == (200, "1"), response.text
    return Answer(events_of(response.text))


def metric(url, name):
    text = http.get(f"{url}/metrics").text
    return sum(map(float, re.findall(rf"^vllm:{name}{{.*}} (\S+)$", text, re.MULTILINE)))


_DRAWN = {"id", "item_id", "call_id", "request_id", "signature", "created", "created_at", "sequence_number"}
_IN_PIECES = {"content", "reasoning", "arguments", "text", "delta", "thinking", "partial_json", "token", "tokens"}


def gist(text):
    """All that a reply says, apart from its random ids and how it is cut into events."""
    said = {}

    def take(path, value, is_listed=False):
        if isinstance(value, dict):
            for key, item in value.items():
                if key not in _DRAWN:
                    take((*path, value.get("type"), key), item, is_listed and key == "logprob")
        elif isinstance(value, list):
            for item in value:
                take(path, item, True)
        elif isinstance(value, str) and path[-1] in _IN_PIECES:
            said[path] = said.get(path, "") + value
        elif is_listed:
            said.setdefault(path, []).append(pytest.approx(value, abs=1e-4))
        elif value is not None:
            said[path] = value

    for event in events_of(text) or [json.loads(text)]:
        take((), event)
    return {path: value for path, value in said.items() if value != ""}


def check_cuts(url, route, body, step=1):
    """Continues from every `step`th token. Each time the reply is vLLM's own, and only the rest is generated."""
    own = http.post(url + route, json=body)
    assert own.status_code == 200, own.text
    whole = ask(url, route, body)
    assert gist(whole.text) == gist(own.text)
    assert len(whole.ids) > 2 and whole.records[-1]["status"] == 200
    ends = itertools.accumulate(len(record["ids"]) for record in whole.records)
    heard = dict(zip(ends, itertools.accumulate(record["text"] for record in whole.records), strict=True))
    for cut in range(1, len(whole.ids), step):
        # A client that is still listening has the text of the saved tokens. One that has restarted needs it again.
        is_listening = cut in heard and cut // step % 2 == 0
        before = metric(url, "generation_tokens_total")
        rest = ask(url, route, body, **whole.saved(cut), repeat=not is_listening)
        text = (heard[cut] if is_listening else "") + rest.text
        # The token route names the weights that made each token, which it knows only of the new ones.
        assert text == whole.text.replace('"default","start":0', f'"default","start":{cut}'), cut
        assert rest.ids == whole.ids[cut:], cut
        assert rest.logprobs == pytest.approx(whole.logprobs[cut:], abs=1e-4), cut
        if not isinstance(whole.records[-1]["stop_reason"], str):  # the engine runs on until it hears of a stop string
            assert metric(url, "generation_tokens_total") - before == len(rest.ids), cut
    return whole
