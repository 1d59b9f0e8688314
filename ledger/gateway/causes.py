"""Why saved answers go unclaimed: each new request is compared with the saved one that it nearly matches."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import Any

from prefix_ledger.gateway import conversation
from prefix_ledger.gateway.asking import MESSAGE_DIGITS, MOST_MESSAGES
from prefix_ledger.gateway.requests import Request
from prefix_ledger.gateway.shelf import Saved

_log = logging.getLogger("prefix_ledger")
_MOST_TOLD = 3

Meta = Mapping[str, Any]


def _messages(meta: Meta) -> list[str]:
    joined = meta.get("messages", "")
    return [joined[at : at + MESSAGE_DIGITS] for at in range(0, len(joined), MESSAGE_DIGITS)]


def _clues(meta: Meta) -> list[tuple[str, str]]:
    """What another request may have in common with this one, the strongest first."""
    clues, messages = [("request", meta.get("request", ""))], _messages(meta)
    if meta.get("after"):
        return [*clues, ("after", meta["after"])]
    return clues + [("last", each) for each in messages[-1:]] + [("first", each) for each in messages[:1]]


def _difference(saved: Meta, new: Meta, request: Request) -> str:
    if saved["request"] == new["request"]:
        if saved["api_key"] != new["api_key"]:
            return "the same request now has another API key"
        if saved.get("episode") != new.get("episode"):
            return "the same request now names another episode"
        return "the server now has another model"
    before, now = _messages(saved), _messages(new)
    turn = conversation.turn_of(conversation.messages_of(request))
    if before == now:
        where = "a setting" if len(now) < MOST_MESSAGES else f"a setting, or a message after the first {MOST_MESSAGES}"
        return f"turn {turn} of a conversation differs in {where}"
    pairs = enumerate(zip_longest(before, now), 1)
    return f"turn {turn} of a conversation first differs at message {next(n for n, (a, b) in pairs if a != b)}"


class Causes:
    def __init__(self, offered: Iterable[Saved]) -> None:
        self._by_clue: dict[tuple[str, str], list[Saved]] = {}
        self._told: set[str] = set()
        for saved in offered:
            for clue in _clues(saved.meta) if "request" in saved.meta else ():
                self._by_clue.setdefault(clue, []).append(saved)

    def explain(self, new: Meta, request: Request, weight_version: int) -> None:
        """Given the `meta` of a new sample. A cause that is certain is said at once, since a kill may come first."""
        for kind, value in _clues(new) if self._by_clue else ():
            near = self._by_clue.get((kind, value), [])
            while near and (near[-1].cause or not near[-1].is_unclaimed):
                near.pop()
            if near and near[-1].version == weight_version:
                near[-1].cause = cause = _difference(near[-1].meta, new, request)
                if kind in ("request", "after") and cause not in self._told and len(self._told) < _MOST_TOLD:
                    self._told.add(cause)
                    _log.warning("A saved answer is not given, because %s.", cause)
                return


def saved_answers(count: int) -> str:
    return f"{count:,} saved answer{'s' * (count != 1)}"


def summary(unclaimed: list[Saved]) -> str:
    known = Counter(saved.cause for saved in unclaimed if saved.cause).most_common(_MOST_TOLD)
    causes = "".join(f" For {count:,}, {cause}." for cause, count in known)
    return f"{saved_answers(len(unclaimed))} went unclaimed.{causes}"
