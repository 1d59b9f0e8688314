"""The parity tests' stand-in for an engine, an agent and a tool. A token is a byte, and nothing is random.

Letters and log-probabilities depend on every id before them, so a prefix that is wrong anywhere changes what follows.
"""

import hashlib
from typing import NamedTuple

from prefix_ledger import Ending

EOS, CALL_TOOL = 256, 257
STOP = "<END>"
OPENING, CLOSING = b"<think>", b"</think>"
TURNS = 2

_THOUGHT = OPENING + b"weigh ######" + CLOSING + "### costs 5 € <EN ##".encode()


class Kind(NamedTuple):
    """A way for a call to end. `#` in the script stands for a letter that depends on the context."""

    script: list[int]
    sampling: dict
    max_tokens: int
    reasons: bool  # it has reasoning to count, so the agent passes `ending=`

    @property
    def tokens(self):
        return min(len(self.script), self.max_tokens)


KINDS = {
    "stop_string": Kind([*_THOUGHT, *STOP.encode()], {"stop": [STOP]}, 200, True),
    "eos": Kind([*_THOUGHT, EOS], {"eos_token_id": EOS}, 200, True),
    "length": Kind([*_THOUGHT, *b"#" * 50], {"temperature": 0.7}, 60, True),
    "stop_token": Kind([*b"#" * 54, CALL_TOOL], {"stop_token_ids": [CALL_TOOL]}, 200, False),
    "bare_length": Kind([*b"#" * 100], {}, 58, False),
}


def kind_of(rollout):
    return KINDS[rollout.partition(".")[0]]


def after(text):
    """How many tokens a call of the kind `stop_string` has once it has said these bytes."""
    return bytes(KINDS["stop_string"].script).index(text) + len(text)


def stream(kind, prompt, prefix):
    """Each next token with its log-probability. Like a real engine it keeps nothing, and never stops by itself."""
    ids = list(prefix)
    while True:
        noise = hashlib.sha256(repr([prompt, ids]).encode()).digest()
        scripted = kind.script[len(ids)] if len(ids) < len(kind.script) else ord("#")
        ids.append(ord("a") + noise[0] % 26 if scripted == ord("#") else scripted)
        yield ids[-1], -int.from_bytes(noise[1:9]) / 2**61


def said(ids):
    return bytes(token for token in ids if token < 256)


def ending_of(kind, ids):
    text = said(ids)
    reasoning = len(b"".join(text.partition(CLOSING)[:2])) if text.startswith(OPENING) else None
    if any(text.endswith(stop.encode()) for stop in kind.sampling.get("stop", ())):
        return Ending("stop", STOP, reasoning)
    if ids[-1] >= 256:
        return Ending("stop", None if ids[-1] == EOS else ids[-1], reasoning)
    return Ending("length", None, reasoning) if len(ids) >= kind.max_tokens else None


def new_episode(rollout):
    return {"turn": 0, "context": list(rollout.encode()), "notebook": []}


def use_tool(episode, ids):
    """The tool answers from all that it has been told, and fails on text that is not whole UTF-8."""
    notebook = [*episode["notebook"], said(ids).decode()]
    answer = hashlib.sha256(repr(notebook).encode()).hexdigest()[:8].encode()
    return {"turn": episode["turn"] + 1, "context": [*episode["context"], *ids, *answer], "notebook": notebook}
