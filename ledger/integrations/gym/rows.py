"""How NeMo Gym's names and records are spelled in the ledger.

Everything that Gym captures is a sealed call, so checkpoints, restores and the collector need no rule of their own
for it. A call's name is `a<Gym's attempt>/<kind>/<model_call_id>`. Its seal's `meta` has what is free of tokens.
"""

from __future__ import annotations

import hashlib
import json
import re
from array import array
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from prefix_ledger.core.errors import UsageError
from prefix_ledger.stores.payload import Payload, PromptPart, TokenDigest, encode_payload

Kind = Literal["tokens", "extras", "record", "failure", "sample"]

ATTEMPT_CALL = "attempt"  # says which of Gym's attempts a rollout's other calls belong to

_ROLLOUT_ID = re.compile(r"([A-Za-z0-9._-]+?)(?:-a([1-9][0-9]*))?")
_LONGEST_ROLLOUT_ID = 256


class GymAttempt(NamedTuple):
    """Gym counts a rollout's attempts from 0, and names all but the first `<rollout>-a<number>`."""

    rollout: str
    number: int

    @classmethod
    def named(cls, rollout_id: str) -> GymAttempt:
        fits = isinstance(rollout_id, str) and len(rollout_id) <= _LONGEST_ROLLOUT_ID
        if not fits or (match := _ROLLOUT_ID.fullmatch(rollout_id)) is None:
            raise UsageError(f"a Gym rollout id must be 1 to {_LONGEST_ROLLOUT_ID} of A-Z a-z 0-9 . _ -")
        return cls(match[1], int(match[2] or 0))

    @property
    def rollout_id(self) -> str:
        return f"{self.rollout}-a{self.number}" if self.number else self.rollout

    @property
    def prefix(self) -> str:
        return f"a{self.number}/"

    def call(self, kind: Kind, model_call_id: str = "") -> str:
        return f"{self.prefix}{kind}/{model_call_id}"

    def failure_call(self, model_call_id: str, reason: str) -> str:
        """One model call may fail for several reasons."""
        return self.call("failure", f"{model_call_id}/{hashlib.sha256(ascii(reason).encode()).hexdigest()[:12]}")


@dataclass(frozen=True, slots=True)
class Row:
    """A call that is begun and sealed at once. `admission` covers all of it, which tells a repeat from a conflict."""

    call: str
    meta: dict[str, Any]
    member: bytes = field(repr=False)
    admission: str
    digest: str
    prompt_tokens: int
    tokens: int
    weight_version: int

    @classmethod
    def of(
        cls, call: str, meta: dict[str, Any], payload: Payload, *, prompt_tokens: int = 0, weight_version: int = 0
    ) -> Row:
        member = encode_payload(payload)
        admission = hashlib.sha256(json.dumps(meta, sort_keys=True).encode() + member).hexdigest()
        digest = TokenDigest(payload.prompt.ids if payload.prompt else array("I"))
        digest.update(payload.ids)
        return cls(call, meta, member, admission, digest.hexdigest(), prompt_tokens, len(payload.ids), weight_version)

    @classmethod
    def note(cls, call: str, meta: dict[str, Any], weight_version: int = 0) -> Row:
        """A row that is all `meta`. The protocol seals no call without a payload, so it has an empty one."""
        return cls.of(call, meta, ungenerated(array("I")), weight_version=weight_version)


def ungenerated(words: array[int]) -> Payload:
    """A terminal row with no generated token. The ledger's digest covers `words`, as it would a prompt."""
    return Payload(0, array("I"), array("d"), [], {}, PromptPart(None, None, 0, words))
