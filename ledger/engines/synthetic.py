"""A model made of a hash: each token and log-probability depends on every token before it, so any slip shows."""

from __future__ import annotations

import json
import math
import time
from functools import reduce

from prefix_ledger.engines.interface import Engine, Output, Running
from prefix_ledger.engines.noise import mix, noise_seed
from prefix_ledger.engines.tokenizer import Chat, Tokenizer

# Ids below 256 are bytes, which prompts are made of. Then come the end of a sequence and the words of an output.
_EOS = 256
_TEXT = (
    "the a every no one some old new small long quiet bright river stone bird ship garden winter letter road "
    "lamp bridge harbour forest clock window café 海 keeps finds carries follows crosses remembers opens leaves "
    "counts builds hears meets and but while until because then over under beside through toward without "
    "slowly again today always never here there home north twice"
)
_WORDS = [f" {word}".encode() for word in _TEXT.split()] + [b",", b"."]
_PIECES = [bytes([byte]) for byte in range(256)] + [b""] + _WORDS
_SHORTEST_CALL = 16
_ODDS_OF_ENDING = 128


class SyntheticTokenizer(Tokenizer):
    identity = "synthetic:v1"
    eos_ids = frozenset({_EOS})
    context_length = 2**20

    def _encode_text(self, text: str) -> list[int]:
        return list(text.encode())

    def _encode_chat(self, chat: Chat) -> list[int]:
        given = {"tools": chat.tools, "arguments": chat.arguments}
        turns = [f"{name}: {json.dumps(value)}" for name, value in given.items() if value]
        for message in chat.messages:
            calls = None if self._first_release else message.get("tool_calls")
            turns.append(f"{message['role']}: {message['content']}{json.dumps(calls) if calls else ''}")
        return [token for turn in turns for token in [*turn.encode(), _EOS]] + list(b"assistant:")

    def _decode(self, ids: list[int]) -> str:
        return b"".join(_PIECES[token] for token in ids).decode(errors="replace")


class SyntheticEngine(Engine):
    """Each step gives every request one token, and takes at least `pace` seconds."""

    continues = frozenset({"seed", "stop", "repetition_penalty"})

    def __init__(self, *, capacity: int, pace: float = 0.0) -> None:
        super().__init__(SyntheticTokenizer(), capacity)
        self._pace = pace
        self._hashes: dict[Running, int] = {}

    def _start(self, progress: Running) -> None:
        request = progress.request
        shaping = [request.top_p, max(request.top_k, 0), request.min_p, request.repetition_penalty]
        start = 0 if shaping == [1, 0, 0, 1] else noise_seed(0, str([*map(float, shaping)]))
        self._hashes[progress] = reduce(mix, progress.context, start)

    def _generate(self) -> list[Output]:
        if self._pace:
            time.sleep(self._pace)
        return [progress.advance(*self._next_token(progress)) for progress in self._running.values()]

    def _stop(self, progress: Running) -> None:
        del self._hashes[progress]

    def _next_token(self, progress: Running) -> tuple[int, float]:
        state = self._hashes[progress]
        draw = mix(state, mix(progress.seed, progress.position) if progress.temperature else 0)
        word, ending = divmod(draw, _ODDS_OF_ENDING)
        token = _EOS if ending == 0 and progress.position >= _SHORTEST_CALL else _EOS + 1 + word % len(_WORDS)
        state = self._hashes[progress] = mix(state, token)
        # 24 bits survive storage as float32, so outputs can be compared exactly.
        return token, -math.ldexp(state % (2**24 - 1) + 1, -22)
