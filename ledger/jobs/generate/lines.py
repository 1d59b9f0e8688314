"""A result as a line of OUT, and what such a line tells when the ledger is lost."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from prefix_ledger import Trajectory
from prefix_ledger.engines.answers import REFUSALS, AnswerParser, Written
from prefix_ledger.errors import UsageError
from prefix_ledger.jobs.generate import parquet_out
from prefix_ledger.jobs.generate.out_file import LINE_OPENING, Line, Receipt, may_be_torn
from prefix_ledger.jobs.generate.plan import Order, Plan
from prefix_ledger.jobs.generate.prompts.rows import Prompt
from prefix_ledger.jobs.generate.prompts.table import Prompts

_OWN_FIELDS = frozenset(
    {"id", "sample", "text", "token_ids", "logprobs", "finish_reason", "error", "fingerprint", "tokens"}
    | {"custom_id", "response"}
)
_BATCH_ID = re.compile(r"batch_req_(\w{16})_(\d+)")
_FINISH_REASON = re.compile(rb'"finish_reason": "(\w+)"')  # a quote within a text is escaped, so it cannot match
_LONGEST_LINE = 2**28
_FAILURES_NAMED = 10


class _Result(NamedTuple):
    """A row that failed or was skipped has that as its `finish_reason`, and the cause as its `error`."""

    text: str
    ids: list[int]
    logprobs: list[float]
    finish_reason: str
    prompt_tokens: int = 0
    error: str = ""
    prompt_ids: Sequence[int] = ()


class Lines:
    def __init__(self, plan: Plan, prompts: Prompts, parser: AnswerParser | None) -> None:
        self._prompts, self._job, self._tokenizer, self._note = prompts, prompts.job, prompts.tokenizer, prompts.note
        self._order, self._started = plan.order, plan.started
        self._parser, self._failures = parser, 0
        if parser and prompts.has_chats():
            self._note(f"Reasoning and tool calls are parsed {parser.description}")

    def line(self, trajectory: Trajectory) -> Line:
        number, sample = self._order.at(self._order.place(trajectory.name))
        prompt, fingerprint = self._prompts[number], self._prompts.fingerprint(number)
        result = self._result(trajectory, prompt)
        form = self._openai if self._job.output_format == "openai" else self._plain
        fields = form(prompt, sample, fingerprint, result)
        for name, value in (prompt.columns or {}).items():
            while name in _OWN_FIELDS or name in fields:
                name = f"input_{name}"
            fields[name] = to_jsonable_python(value, inf_nan_mode="null") if not isinstance(value, str) else value
        if result.finish_reason == "error":
            self._name_failure(prompt, f"failed: {result.error}")
        data = parquet_out.as_line(fields) if self._job.parquet else json.dumps(fields).encode() + b"\n"
        return Line(data, len(result.ids), result.finish_reason)

    def _name_failure(self, prompt: Prompt, what: str) -> None:
        self._failures += 1
        if self._failures <= _FAILURES_NAMED:
            self._note(f"{self._job.prompts}, {prompt.place} {what}")

    def _result(self, trajectory: Trajectory, prompt: Prompt) -> _Result:
        if failure := trajectory.meta:
            return _Result("", [], [], failure["finish_reason"], error=failure["error"])
        (call,) = trajectory.calls
        asked = call.prompt_ids or ()
        text = _before_any(self._job.sampling(prompt.settings)["stop"], self._tokenizer.decode(call.ids, after=asked))
        return _Result(text, call.ids, call.logprobs, call.finish_reason, call.prompt_tokens, prompt_ids=asked)

    def _message(self, prompt: Prompt, name: str, result: _Result) -> dict[str, Any]:
        if self._parser and result.ids:
            arguments = self._prompts.template_arguments(prompt)
            written = Written(result.text, result.ids, result.prompt_ids, prompt.tools or (), arguments)
            try:
                return _message_of(self._parser, written, self._job.sampling(prompt.settings)["stop"], name)
            except UsageError as error:
                if error.details.get("status") not in REFUSALS:
                    raise
                self._name_failure(prompt, f"has its result as the model wrote it, and not parsed: {error.message}")
        return {"role": "assistant", "content": result.text}

    def _plain(self, prompt: Prompt, sample: int, fingerprint: str, result: _Result) -> dict[str, Any]:
        fields: dict[str, Any] = {"id": prompt.id, "sample": sample, "text": result.text}
        if self._job.text_only:
            fields["tokens"] = len(result.ids)
        else:
            fields |= {"token_ids": result.ids, "logprobs": result.logprobs}
        fields["finish_reason"] = result.finish_reason
        if self._started is None:
            return fields | ({"error": result.error} if result.error else {})
        # Text on every line, because readers such as Arrow take a column's type from the first lines.
        return fields | {"error": result.error, "fingerprint": fingerprint}

    def _openai(self, prompt: Prompt, sample: int, fingerprint: str, result: _Result) -> dict[str, Any]:
        name = f"{fingerprint}_{sample}"
        fields = {"id": f"batch_req_{name}", "custom_id": str(prompt.id)}
        if result.error:
            return {**fields, "response": None, "error": {"code": result.finish_reason, "message": result.error}}
        is_chat, tokens = not isinstance(prompt.content, str), len(result.ids)
        answer: dict[str, Any] = {"message": self._message(prompt, name, result)} if is_chat else {"text": result.text}
        has_called = result.finish_reason == "stop" and "tool_calls" in answer.get("message", ())
        body = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{name}",
            "object": "chat.completion" if is_chat else "text_completion",
            "created": int(self._started.timestamp()) if self._started else 0,
            "model": self._job.model,
            "choices": [
                {"index": sample, **answer, "finish_reason": "tool_calls" if has_called else result.finish_reason}
            ],
            "usage": {
                "prompt_tokens": result.prompt_tokens,
                "completion_tokens": tokens,
                "total_tokens": result.prompt_tokens + tokens,
            },
        }
        return {**fields, "response": {"status_code": 200, "request_id": name, "body": body}, "error": None}


def _message_of(parser: AnswerParser, written: Written, stops: Sequence[str], name: str) -> dict[str, Any]:
    """Its calls get their ids from the result's `name`, because every launch has to write the same line."""
    answer = parser.parse(written)
    # A server that is given the ids has the stop string too.
    content, reasoning = (text and _before_any(stops, text) for text in (answer.content, answer.reasoning))
    message: dict[str, Any] = {"role": "assistant", "content": content}
    if reasoning is not None:
        message[parser.reasoning_field] = reasoning
    if answer.calls:
        message["tool_calls"] = [
            {"id": f"call_{name}_{number}", "type": "function", "function": {"name": function, "arguments": arguments}}
            for number, (function, arguments) in enumerate(answer.calls)
        ]
    return message


def _before_any(stops: Sequence[str], text: str) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


def count_cut_off(out: Path, lines: int) -> int:
    """Of OUT's first lines. They are counted there, since an earlier launch may have written any of them."""
    if not lines:
        return 0
    with out.open("rb") as file:
        return sum(found[1] == b"length" for found in map(_FINISH_REASON.search, islice(file, lines)) if found)


def read_back(out: Path, prompts: Prompts) -> tuple[Order, Receipt]:
    """What OUT's whole lines hold. It raises unless each was made from one of these prompts, with these settings."""
    receipt, digest = Receipt(), hashlib.sha256()

    def results() -> Iterator[tuple[int, int]]:
        nonlocal receipt
        with out.open("rb") as file:
            while data := file.readline(_LONGEST_LINE):
                # A kill tears the last line, and a power cut can leave holes in the last few.
                # With no whole line before it, nothing shows that the file is a job's.
                is_torn = b"\0" in data or (not data.endswith(b"\n") and len(data) < _LONGEST_LINE)
                if is_torn and receipt.lines and may_be_torn(data[: len(LINE_OPENING)]):
                    return
                if is_torn:
                    raise UsageError(f"its line {receipt.lines + 1:,} is not a whole result")
                fingerprint, sample, line = _parsed(data, receipt.lines + 1)
                if (number := prompts.number_of(fingerprint)) is None:
                    raise UsageError(
                        f"its line {receipt.lines + 1:,} was made from another prompt, model, tokenizer, chat template "
                        "or settings"
                    )
                digest.update(data)
                receipt = receipt.after(line)
                yield number, sample

    try:
        return Order.of(results()), receipt._replace(sha256=digest.hexdigest())
    except OSError as error:
        raise UsageError(f"it cannot be read: {error.strerror}") from None


def _parsed(data: bytes, number: int) -> tuple[str, int, Line]:
    try:
        fields: Mapping[str, Any] = json.loads(data)
        if "response" in fields and (name := _BATCH_ID.fullmatch(fields["id"])):
            fingerprint, sample = name[1], int(name[2])
            tokens = 0 if fields["error"] else fields["response"]["body"]["usage"]["completion_tokens"]
            reason = fields["error"]["code"] if fields["error"] else "stop"
        else:
            fingerprint, sample, reason = fields["fingerprint"], fields["sample"], fields["finish_reason"]
            tokens = fields["tokens"] if "tokens" in fields else len(fields["token_ids"])
        if isinstance(sample, int) and sample >= 0 and re.fullmatch(r"[0-9a-f]{16}", fingerprint):
            return fingerprint, sample, Line(data, int(tokens), reason)
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    raise UsageError(f"its line {number:,} is not a result with a fingerprint")
