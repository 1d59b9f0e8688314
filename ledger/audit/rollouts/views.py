"""Rows as a person reads them: a line for each rollout, or one rollout turn by turn. The caller escapes each line."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby

from prefix_ledger.audit.rollouts.contents import Row
from prefix_ledger.core.text import counted

Decode = Callable[[Sequence[int], Sequence[int]], str]
"""The text of some ids, given those before them."""

_OF_THE_ROLLOUT = ("rollout", "outcome", "batch", "retired_at", "rolled_back", "ended", "partial")


def _by_version(rows: Iterable[Row]) -> Iterator[Iterator[Row]]:
    return (own for _, own in groupby(rows, lambda row: (row["rollout"], row["ended"])))


def with_text(row: Row, decode: Decode) -> Row:
    prompt = row["prompt_token_ids"]
    text = decode(row["token_ids"], prompt or ())
    return {**row, "prompt": None if prompt is None else decode(prompt, ()), "text": text}


def summaries(rows: Iterable[Row]) -> Iterator[Row]:
    for own in _by_version(rows):
        calls = unfinished = tokens = prompt_tokens = 0
        versions: set[int] = set()
        for row in own:
            calls += row["call"] is not None
            unfinished += row["call"] is not None and row["finish_reason"] is None
            tokens += len(row["token_ids"])
            prompt_tokens = max(prompt_tokens, row["prompt_tokens"])
            versions.update(each for each in set(row["weight_versions"]) if each is not None)
        counts = {"calls": calls, "unfinished": unfinished, "tokens": tokens, "longest_prompt": prompt_tokens}
        yield {name: row[name] for name in _OF_THE_ROLLOUT} | counts | {"weight_versions": sorted(versions)}


def standing(row: Row) -> str:
    notes = [note for name, note in (("rolled_back", "rolled back"), ("partial", "partial")) if row[name]]
    return ", ".join([row["outcome"], *notes])


def conversation(rows: Iterable[Row], decode: Decode | None) -> Iterator[str]:
    """A turn shows only what its prompt adds to the turn before. Text is set off by a bar, so it forges no heading."""

    def barred(text: str) -> Iterator[str]:
        return (f"  | {line}" for line in text.split("\n"))

    def quoted(ids: Sequence[int], before: Sequence[int]) -> Iterator[str]:
        return barred(decode(ids, before) if decode else " ".join(map(str, ids)))

    for number, own in enumerate(_by_version(rows)):
        context: list[int] = []
        for turn, row in enumerate(own):
            if not turn:
                batch = "" if row["batch"] is None else f", in batch {row['batch']}"
                yield from [""] * bool(number)
                yield f"Rollout {row['rollout']}: {standing(row)}{batch}"
            for title, name in ((f"Request to {row.get('route')}:", "request"), ("Answer:", "answer")):
                if row.get(name) is not None:
                    yield from ("", title)
                    yield from barred(json.dumps(row[name], ensure_ascii=False, indent=2))
            if row["call"] is None:
                continue
            prompt, ids = row["prompt_token_ids"], row["token_ids"]
            heading = f"Prompt of {row['call']}, {counted(row['prompt_tokens'], 'token')}"
            yield ""
            if prompt is None:
                yield f"{heading}: not stored"
            else:
                shared = len(context) if prompt[: len(context)] == context else 0
                yield f"{heading}, of which {len(prompt) - shared:,} are new:" if shared else f"{heading}:"
                yield from quoted(prompt[shared:], prompt[:shared])
            start = f" from token {row['first_token']:,} on" if row["first_token"] else ""
            ending = row["finish_reason"] or "unfinished"
            yield f"Output of {row['call']}, {counted(len(ids), 'token')}{start} ({ending}):"
            yield from quoted(ids, prompt or ())
            context = [] if prompt is None else prompt + ids
        for title, values in (("Result", row["results"]), ("Meta of", row["meta"])):
            yield from [""] * bool(values)
            for name, value in values.items():
                shown = (
                    counted(len(value), "byte") if isinstance(value, bytes) else json.dumps(value, ensure_ascii=False)
                )
                yield f"{title} {name}: {shown}"
