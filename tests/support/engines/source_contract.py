"""What must hold of every source of tokens under the one loop. A test class inherits it, and supplies a `rig`."""

import asyncio
import math
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest

from prefix_ledger import Retry
from prefix_ledger.core.resume import after_prefix
from prefix_ledger.engines import Interrupted, Source, Tokens, continue_call
from prefix_ledger.errors import EngineFault, EngineUnreachable

BUDGET = 12


@dataclass
class Rig:
    """The source must give `prompt` the same tokens each time, and more than `BUDGET` of them."""

    source: Source
    prompt: list
    sampling: dict = field(default_factory=lambda: {"temperature": 0})
    run: Callable = asyncio.run
    tolerance: float = 0.0

    def go(self, call, source=None, seed=1):
        return self.run(continue_call(call, self.prompt, source or self.source, seed=seed))

    def call(self, budget=BUDGET, **settings):
        return CallInMemory(budget, self.sampling | settings)


class CallInMemory:
    """All of a call that the loop may use."""

    def __init__(self, budget, sampling):
        self._budget, self._sampling = budget, sampling
        self.ids, self.logprobs, self.result = [], [], None

    done = property(lambda self: self.result is not None)
    remaining = property(lambda self: self._budget - len(self.ids))
    sampling = property(lambda self: after_prefix(self._sampling, len(self.ids)))

    def append(self, ids, logprobs, *, weight_version=None, arrays=None, last=False):
        assert len(ids) <= self.remaining and not self.done
        self.ids, self.logprobs = self.ids + ids, self.logprobs + logprobs

    def set_prompt_arrays(self, arrays):
        self.prompt_arrays = arrays

    async def seal(self, finish_reason, *, stop_reason, meta):
        self.result = SimpleNamespace(ids=self.ids, logprobs=self.logprobs, finish_reason=finish_reason, meta=meta)


class Failing(Source):
    """Another source, which meets these `faults` in turn: after how many tokens, and what happens then."""

    retry = Retry(math.inf, 1e-4, 1e-4, retries=2)

    def __init__(self, source, *faults):
        self._source, self._faults, self.asked = source, [*faults, (math.inf, None)], []
        self.continues, self.slice_tokens, self.allows_nan = source.continues, source.slice_tokens, source.allows_nan

    async def stream(self, rest):
        self.asked.append(rest)
        async with aclosing(self._source.stream(rest)) as stream:
            async for tokens in stream:
                left, fault = self._faults[0]
                if len(tokens.ids) >= left:
                    del self._faults[0]
                    yield Tokens(tokens.ids[:left], tokens.logprobs[:left])
                    if isinstance(fault, BaseException):
                        raise fault
                    if fault:
                        yield fault
                    return
                self._faults[0] = left - len(tokens.ids), fault
                yield tokens


class SourceContract:
    @pytest.fixture
    def whole(self, rig):
        return rig.go(rig.call())

    def test_a_call_ends_at_its_budget_and_is_then_not_asked_for_again(self, rig):
        call = rig.call()
        result = rig.go(call)
        assert (len(result.ids), result.finish_reason) == (BUDGET, "length")
        assert rig.go(call, Failing(rig.source, (0, KeyError()))) is result

    @pytest.mark.parametrize("cut", [1, 5, BUDGET - 1, BUDGET])
    def test_a_prefix_is_continued_to_the_same_end(self, rig, whole, cut):
        call = rig.call()
        call.append(whole.ids[:cut], whole.logprobs[:cut])
        result = rig.go(call)
        assert (result.ids, result.finish_reason) == (whole.ids, "length")
        assert result.logprobs == pytest.approx(whole.logprobs, abs=rig.tolerance, rel=0)

    def test_neither_a_break_nor_a_silent_end_nor_an_early_length_ends_a_call(self, rig, whole):
        faults = [(1, Interrupted("reset")), (0, None), (2, None), (1, Tokens(finish_reason="length"))]
        source = Failing(rig.source, *faults)
        assert rig.go(rig.call(), source).ids == whole.ids
        assert all(whole.ids[:cut] in [rest.prefix for rest in source.asked] for cut in (1, 3, 4))
        assert all(len(rest.prefix) + rest.max_tokens <= BUDGET for rest in source.asked)

    @pytest.mark.parametrize(
        ("faults", "error"),
        [
            ([(2, None), (0, None), (0, None), (0, None)], EngineUnreachable),
            ([(2, Interrupted("reset")), (0, Interrupted("reset")), (0, Interrupted("reset"))], EngineUnreachable),
            ([(2, RuntimeError("a reward failed"))], RuntimeError),
            ([(2, Tokens([1, 2], [-1.0]))], EngineFault),
        ],
    )
    def test_a_call_that_no_source_has_ended_keeps_its_tokens_unsealed(self, rig, whole, faults, error):
        call = rig.call()
        with pytest.raises(error):
            rig.go(call, Failing(rig.source, *faults))
        assert (call.done, call.ids) == (False, whole.ids[:2])
        assert rig.go(call).ids == whole.ids

    def test_nan_is_a_fault_unless_the_trainer_takes_it(self, rig, whole):
        call, source = rig.call(), Failing(rig.source, (2, Tokens(whole.ids[2:3], [math.nan])))
        if source.allows_nan:
            assert math.isnan(rig.go(call, source).logprobs[2])
        else:
            with pytest.raises(EngineFault, match="NaN"):
                rig.go(call, source)
            assert call.ids == whole.ids[:2]

    def test_nothing_is_asked_for_after_an_end_token_whose_reason_was_lost(self, rig, whole):
        source = Failing(rig.source, (2, Interrupted("reset")))
        result = rig.go(rig.call(eos_token_id=[whole.ids[1]]), source)
        assert (result.ids[-1], result.finish_reason) == (whole.ids[1], "stop")
        assert all(whole.ids[1] not in rest.prefix for rest in source.asked)

    def test_a_continuation_repeats_no_noise(self, rig):
        source = Failing(rig.source, (1, None))
        rig.go(rig.call(), source)
        first, second = (rest.seed for rest in source.asked[:2])
        assert (first == second) == ("seed" in rig.source.continues)
