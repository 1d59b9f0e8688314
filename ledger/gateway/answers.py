"""Answers as JSON. A choice is kept in its streamed form, as one delta that holds everything."""

from __future__ import annotations

from prefix_ledger.gateway.requests import CHAT, COMPLETIONS, HttpError, Json

ENDING = ("finish_reason", "stop_reason", "weight_versions")  # a client gets these only once the answer is durable
_TEXT = frozenset({"content", "reasoning", "reasoning_content", "refusal", "text", "arguments"})


def merge(into: Json, delta: Json) -> None:
    """Adds a delta to what came before it. `into` shares with `delta` nothing that a later merge changes."""
    for name, value in delta.items():
        had = into.get(name)
        if isinstance(value, dict):
            into[name] = had = had or {}
            merge(had, value)
        elif isinstance(value, list):
            into[name] = had = had or []
            if name == "tool_calls":
                for call in value:
                    merge(_tool_call(had, _index_of(call, had)), call)
            else:
                had += value
        elif had is None:
            into[name] = value
        elif value:
            into[name] = had + value if name in _TEXT else value


def _index_of(call: Json, earlier: list[Json]) -> int:
    """Some servers send no index. A call is then known by its id, and a delta without one adds to the last call."""
    if (index := call.get("index")) is not None:
        return int(index)
    same = (each["index"] for each in reversed(earlier) if call.get("id") in (None, "", each.get("id")))
    return next(same, len(earlier))


def _tool_call(calls: list[Json], index: int) -> Json:
    for call in calls:
        if call["index"] == index:
            return call
    calls.append({"index": index})
    return calls[-1]


def without_overlap(delta: Json, sent: Json) -> Json:
    """The new part of `delta`, when an answer is told again from its start. It uses up what it skips of `sent`."""
    new: Json = {}
    for name, value in delta.items():
        had = sent.get(name)
        if not had or not value:
            new[name] = value
        elif isinstance(value, dict):
            new[name] = without_overlap(value, had)
        elif name == "tool_calls":
            calls = [(call["index"], without_overlap(call, _tool_call(had, call["index"]))) for call in value]
            new[name] = [call | {"index": index} for index, call in calls]
        elif isinstance(value, list) or name in _TEXT:
            if isinstance(value, str) and value[: len(had)] != had[: len(value)]:
                raise HttpError(
                    502, "stream_broken", "The engine parsed the start of this answer differently. Ask again."
                )
            new[name], sent[name] = value[len(had) :], had[len(value) :]
    return new


def head_of(event: Json) -> Json:
    """The fields of a chunk, or of a whole response, that belong to none of its choices."""
    return {name: value for name, value in event.items() if name != "choices" and value is not None}


def without_ending(choice: Json) -> Json:
    return {name: value for name, value in choice.items() if name not in ENDING}


def as_streamed(choice: Json) -> Json:
    """A choice of a whole response, as a delta."""
    if (message := choice.pop("message", None)) is not None:
        for index, call in enumerate(message.get("tool_calls") or ()):
            call["index"] = index
        choice["delta"] = message
    return choice


def _as_whole(choice: Json, index: int) -> Json:
    whole: Json = {"logprobs": None, **choice, "index": index}
    if (delta := whole.pop("delta", None)) is not None:
        whole["message"] = message = {"role": "assistant", "content": None, **delta}
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = [{name: value for name, value in call.items() if name != "index"} for call in calls]
            message["content"] = message["content"] or None
    return whole


def chunk_head(route: str, head: Json) -> Json:
    kind = {CHAT: {"object": "chat.completion.chunk"}, COMPLETIONS: {"object": "text_completion"}}.get(route, {})
    names = {name: head[name] for name in ("id", "request_id", "created", "model", "output_mode") if name in head}
    return names | kind


def response(route: str, answers: list[Json], per_prompt: int) -> Json:
    """Each answer is a response with one choice. There are `per_prompt` for each prompt."""
    kind = {"object": "chat.completion"} if route == CHAT else {}
    choices = [_as_whole(answer["choice"], index) for index, answer in enumerate(answers)]
    return {**answers[0]["head"], **kind, "choices": choices, "usage": usage(answers, per_prompt)}


def usage(answers: list[Json], per_prompt: int) -> Json | None:
    """As the engine counts a request with several choices: each prompt once."""
    each: list[Json] = [answer["head"].get("usage") or {} for answer in answers]
    if len(each) == 1 or not all(each):
        return each[0] or None
    total: Json = {}
    for index, one in enumerate(each):
        _add(total, {name: v for name, v in one.items() if index % per_prompt == 0 or not name.startswith("prompt")})
    return total | usage_of(total["prompt_tokens"], total["completion_tokens"])


def _add(total: Json, counts: Json) -> None:
    for name, value in counts.items():
        if isinstance(value, dict):
            total[name] = total.get(name) or {}
            _add(total[name], value)
        elif isinstance(value, int | float):
            total[name] = (total.get(name) or 0) + value
        else:
            total.setdefault(name, value)


def usage_of(prompt: int, generated: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
