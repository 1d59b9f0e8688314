"""One HTTP request as the ledger knows it: by digests alone."""

from __future__ import annotations

import time
from functools import cached_property

from prefix_ledger.gateway import conversation, requests
from prefix_ledger.gateway.backends.base import Model
from prefix_ledger.gateway.headers import Caller
from prefix_ledger.gateway.records import Records
from prefix_ledger.gateway.requests import Json, Request
from prefix_ledger.gateway.shelf import KEYED, OWNED

MESSAGE_DIGITS, MOST_MESSAGES = 6, 256
UNSPLIT = -1  # in the place of a choice's number, for a request whose several choices are one sample


class Asking:
    def __init__(self, records: Records, whole: Request, caller: Caller, model: Model) -> None:
        self._records, self.whole, self.caller, self.model = records, whole, caller, model
        self._identity = requests.identity(whole)
        self.body = records.digest(self._identity, model.identity)

    @property
    def is_repeatable(self) -> bool:
        """Whether an answer that it has had before is still the right one, and no duplicate."""
        return self.whole.is_repeatable or self.caller.episode is not None

    @cached_property
    def who(self) -> str:
        return self._records.digest(self.caller.api_key, self.caller.episode)

    def group(self, choice: int, weight_version: int) -> str:
        """What the names of this choice's samples begin with."""
        records, (api_key, idempotency_key, episode, owner) = self._records, self.caller
        if idempotency_key is not None:
            owned = OWNED + records.digest(owner) if owner else ""
            return KEYED + records.digest(api_key, idempotency_key, choice) + owned
        named = [] if episode is None else [episode]
        return f"{records.digest(self.body, records.shard.name, api_key, choice, *named)}.{weight_version}"

    def meta(self, after: str | None) -> Json:
        """For a new sample. `model` and `after` decide what a restart gives again, and the rest explains it."""
        digest, messages = self._records.digest, conversation.messages_of(self.whole)
        meta: Json = {
            "at": int(time.time()),
            "model": self.model.witness,
            "after": after,
            "repeatable": self.is_repeatable,
            "request": digest(self._identity)[:12],
            "api_key": digest(self.caller.api_key)[:8],
            "episode": self.caller.episode and digest(self.caller.episode)[:8],
            "messages": "".join(digest(each)[:MESSAGE_DIGITS] for each in messages[:MOST_MESSAGES]),
        }
        return {name: value for name, value in meta.items() if value}
