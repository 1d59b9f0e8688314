"""`prefix-ledger rollouts` on a gateway's run."""

import json

import pyarrow.parquet

from prefix_ledger.audit import read_rollouts
from tests.support.engines.stand_in_api import ANSWERS, MESSAGES, RESPONSES
from tests.support.operations import operate

CHAT = "/v1/chat/completions"
SAID = [{"role": "user", "content": "a private question \x1b[2J"}]


def by_request(url):
    return {json.dumps(row["request"], sort_keys=True): row for row in read_rollouts("job", url=url)}


def key(body):
    return json.dumps(body, sort_keys=True)


def test_continued_answers_have_their_requests_and_tokens(gateway, url, tmp_path):
    chat = {"model": "tiny", "messages": SAID, "max_tokens": 6, "temperature": 0, "return_token_ids": True}
    completion = {"model": "tiny", "prompt": ["a private question", "another"], "max_tokens": 4}
    whole, several = gateway.ask(CHAT, chat), gateway.ask("/v1/completions", completion)
    list(gateway.events(CHAT, chat))

    rows = by_request(url)
    assert len(rows) == 4
    assert (rows[key(chat)]["route"], rows[key(chat)]["answer"]) == (CHAT, whole)
    assert rows[key(chat)]["token_ids"] == whole["choices"][0]["token_ids"]
    assert rows[key(chat | {"stream": True})]["answer"]["choices"][0]["message"] == whole["choices"][0]["message"]
    texts = [rows[key(completion | {"prompt": each})]["answer"]["choices"][0]["text"] for each in completion["prompt"]]
    assert texts == [choice["text"] for choice in several["choices"]]

    assert operate(url, "rollouts", "job", "-o", tmp_path / "out.parquet").returncode == 0
    written = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()
    assert {key(json.loads(row["request"])): json.loads(row["answer"]) for row in written} == {
        request: row["answer"] for request, row in rows.items()
    }
    shown = operate(url, "rollouts", "job", "--rollout", rows[key(chat)]["rollout"]).stdout
    assert (f"Request to {CHAT}:" in shown, "a private question" in shown, "\x1b" in shown) == (True, True, False)
    assert "private" not in repr(gateway.query("SELECT * FROM ledger.events")) + gateway.log.read_text()


def test_a_stream_of_any_route_reads_as_its_whole_answer_and_no_credential_is_stored(serve, api, url, tmp_path):
    gateway = serve("--endpoint", api.url)
    server = {"type": "mcp", "server_url": "https://tools.invalid"}
    bodies = [
        (route, {"model": "m", "stream": streamed, "input" if route == RESPONSES else "messages": SAID, "seed": number})
        for number, (route, streamed) in enumerate((r, s) for r in (RESPONSES, MESSAGES, CHAT) for s in (False, True))
    ]
    for route, body in bodies:
        tools = [server | {"authorization": "sk-hidden", "headers": {"X-Key": "sk-hidden"}}]
        secret = {
            "api_key": "sk-hidden",
            "tools": tools,
            "mcp_servers": [server | {"authorization_token": "sk-hidden"}],
        }
        assert gateway.post(route, body | secret, Authorization="Bearer sk-hidden").status_code == 200

    rows = by_request(url)
    assert len(rows) == len(bodies)  # and none for the gateway's own records of responses
    for number, (route, body) in enumerate(bodies):
        row = rows[key(body | {"tools": [server], "mcp_servers": [server]})]
        whole, _ = ANSWERS[route](number, body)
        assert row["route"] == route
        if route == CHAT and body["stream"]:  # which has no usage unless that is asked for
            assert row["answer"]["choices"] == [whole["choices"][0] | {"logprobs": None}]
        else:
            assert row["answer"] == whole
    assert not any(b"sk-hidden" in file.read_bytes() for file in (tmp_path / "store").rglob("*") if file.is_file())
