"""Driving an engine as a shard does, and comparing what comes out."""

from dataclasses import dataclass, field, replace

import pytest


@dataclass
class Result:
    ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: int | None = None

    def take(self, output):
        assert self.finish_reason is None, "an output came after the finish"
        assert len(output.ids) == len(output.logprobs)
        self.ids += output.ids
        self.logprobs += output.logprobs
        self.finish_reason, self.stop_reason = output.finish_reason, output.stop_reason


def drive(engine, requests, joining=None):
    """Each request's result by key, with at most `joining` of them added before each step."""
    waiting = list(requests)
    results = {request.key: Result() for request in waiting}
    while waiting or engine.active:
        for _ in range(min(engine.free, len(waiting), joining or engine.free)):
            engine.add(waiting.pop(0))
        for output in engine.step():
            results[output.key].take(output)
    return results


def run(engine, request):
    return drive(engine, [request])[request.key]


def resumed(request, whole, cut):
    """The request as it is made again after `cut` of its tokens were saved."""
    return replace(request, key=f"{request.key}@{cut}", prefix=whole.ids[:cut], remaining=request.remaining - cut)


def assert_continues(rest, whole, cut=0, tolerance=0.0):
    assert rest.ids == whole.ids[cut:]
    assert rest.logprobs == pytest.approx(whole.logprobs[cut:], abs=tolerance, rel=0)
    assert (rest.finish_reason, rest.stop_reason) == (whole.finish_reason, whole.stop_reason)
