"""A sample's request and answer, as `prefix-ledger rollouts` gives them.

The request is stored inside the result `answer`. So it costs the ledger no command, and it is never in an event.
"""

from __future__ import annotations

import re
from typing import Any

import orjson

from prefix_ledger.gateway import answers, readers, storage
from prefix_ledger.gateway.requests import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Json, Request
from prefix_ledger.gateway.tape import Tape

# Routers take credentials at the top of a body, and OpenAI and Anthropic take those of MCP servers in these two lists.
_CREDENTIAL = re.compile(r"authorization.*|(extra_)?headers|api_?key|.*(secret|credential).*|aws_.*", re.IGNORECASE)
_WITH_CREDENTIALS = ("tools", "mcp_servers")


def to_bytes(request: Request, answer: Json | Tape) -> bytes:
    body = _without_credentials(request.body)
    for name in _WITH_CREDENTIALS:
        if isinstance(body.get(name), list):
            body[name] = [_without_credentials(each) if isinstance(each, dict) else each for each in body[name]]
    # It is kept as text, so that giving the answer again does not have to parse it.
    asked = {"route": request.route, "request": orjson.dumps(body).decode()}
    return answer.to_bytes(asked) if isinstance(answer, Tape) else orjson.dumps(answer | asked)


def from_bytes(stored: bytes) -> Json | Tape:
    answer: Json | Tape = orjson.loads(stored) if stored.startswith(b"{") else Tape.from_bytes(stored)
    return answer


def _without_credentials(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if not _CREDENTIAL.fullmatch(name)}


def with_exchange(row: dict[str, Any]) -> dict[str, Any]:
    """Gives a row of a sample with `route`, `request` and `answer` in the place of the gateway's own results."""
    results, columns = row["results"], dict.fromkeys(("route", "request", "answer"))
    if stored := storage.get(results, "answer"):
        answer = from_bytes(stored)
        asked = answer.summary if isinstance(answer, Tape) else answer
        request = orjson.loads(asked["request"]) if "request" in asked else None  # 0.2.0 stored none
        columns = {"route": asked.get("route"), "request": request, "answer": _as_one_response(answer)}
    if row["prompt_token_ids"] is None and row["call"] is not None and "prompt" in results:
        columns["prompt_token_ids"] = orjson.loads(results["prompt"])
    return row | columns | {"results": {}}


def _as_one_response(answer: Json | Tape) -> Json:
    """Gives what a client that did not stream would have got."""
    if not isinstance(answer, Tape):
        choices = [answer]
    elif (route := answer.summary["route"]) == RESPONSES or not answer.is_events:
        return answer.final_response()
    elif route == MESSAGES:
        return readers.MessagesReader(Request(route, {}, {})).read(answer).message()
    else:
        choices = readers.as_answers(answer, Request(CHAT, {}, {}))
    return answers.response(CHAT if "delta" in choices[0]["choice"] else COMPLETIONS, choices, len(choices))
