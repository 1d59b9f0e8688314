"""A policy made of a hash, its task, and what an unbroken job would get from the two.

An id depends on every id before it. A log-probability also depends on the weights, which depend on all that they have
learned from, so a token from weights that a restore undid gives itself away.
"""

from functools import reduce
from random import Random
from typing import NamedTuple
from zlib import crc32

EOS = 0
SAMPLING = {"temperature": 0, "eos_token_id": EOS}


class Weights(NamedTuple):
    fingerprints: tuple[int, ...] = (0,)  # of each version up to this one
    trained: tuple[str, ...] = ()
    rounding: int = 0  # moves the numbers a little, and no token

    @property
    def version(self):
        return len(self.fingerprints) - 1

    def after(self, names, noise):
        return Weights((*self.fingerprints, noise), (*self.trained, *names))

    def learning_from(self, names, logprobs, verdicts, update, rounding):
        """The same batches in the same order give the same weights, and nothing else does."""
        lesson = self.fingerprints[-1], list(names), logprobs, verdicts, update
        return self.after(names, crc32(repr(lesson).encode()) % 2**24)._replace(rounding=rounding)

    def numbers(self):
        """What the job gives as `weights`. Any two that make other tokens are about equally far apart."""
        exact, error = Random(repr(self.fingerprints)), Random(self.rounding)
        return [exact.gauss() + error.gauss() / 100 for _ in range(32)]


class Turn(NamedTuple):
    name: str
    max_tokens: int
    observation: list[int]  # what the task or a tool adds to the context first
    aside: bool  # a call that is left out of the trajectory


def _mix(state, token):
    return (state * 6364136223846793005 + token + 1442695040888963407) % 2**64


def turns(rollout):
    state, found = _mix(crc32(rollout.encode()), 0), []
    for number in range(1 + (state >> 40) % 4):
        state = _mix(state, number)
        aside = number == 1 and (state >> 50) % 3 == 0
        found.append(Turn(f"turn-{number}", 3 + (state >> 30) % 30, [1 + (state >> 20) % 999, 7, 1 + number], aside))
    return found


def continuation(context, budget):
    """Each further id, with the state that its log-probability comes from."""
    state = reduce(_mix, context, 0)
    for _ in range(budget):
        token = EOS if (state >> 33) % 24 == 0 else 1 + (state >> 40) % 999
        state = _mix(state, token)
        yield token, state
        if token == EOS:
            return


def logprob(state, fingerprint):
    return -(((state >> 30) ^ fingerprint) % 2**24) / 2**22


def finish_reason(ids):
    return "stop" if ids[-1] == EOS else "length"


def unbroken(rollout):
    """Each call's turn, prompt, ids and states."""
    context, calls = [], {}
    for turn in turns(rollout):
        prompt = context + turn.observation
        ids, states = map(list, zip(*continuation(prompt, turn.max_tokens), strict=True))
        calls[turn.name] = turn, prompt, ids, states
        context = context if turn.aside else prompt + ids
    return calls


def unbroken_weights(groups, head_start):
    """Of a job that generates each group with the weights that have learned from all before it.

    The weights of the step before make the first `head_start` tokens of each rollout.
    """
    weights = Weights()
    for group in groups:
        older, newer = weights.fingerprints[-2:][0], weights.fingerprints[-1]
        logprobs = [
            [logprob(state, older if number == 0 and at < head_start else newer) for at, state in enumerate(states)]
            for name in group
            for number, (turn, _, _, states) in enumerate(unbroken(name).values())
            if not turn.aside
        ]
        weights = weights.learning_from(group, logprobs, [0] * len(group), 0, 0)
    return weights
