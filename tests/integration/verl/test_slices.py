"""verl's servers as a source of tokens."""

import asyncio
from types import SimpleNamespace

import pytest
from verl.workers.rollout.replica import TokenOutput

from prefix_ledger.engines import continue_call
from prefix_ledger.integrations.verl.slices import Slices
from tests.support.engines.source_contract import CallInMemory, Rig, SourceContract

pytestmark = pytest.mark.isolated

SAMPLING = {"temperature": 1.0, "logprobs": True, "eos_token_id": []}


async def answer(prompt_ids, sampling_params):
    ids = list(range(len(prompt_ids), len(prompt_ids) + sampling_params["max_tokens"]))
    drafts = {"spec_num_draft_tokens": 3 * len(ids), "spec_num_accepted_tokens": len(ids)}
    return TokenOutput(token_ids=ids, log_probs=[-1.0] * len(ids), stop_reason="completed", extra_fields=drafts)


@pytest.fixture
def rig():
    source = Slices(answer, SimpleNamespace(spans=[]), 0, routes=False)
    source.slice_tokens = 5
    return Rig(source, [1, 2], SAMPLING)


class TestSlices(SourceContract):
    pass


def test_the_counts_of_speculative_decoding_add_up_over_the_slices(rig):
    result = asyncio.run(continue_call(CallInMemory(12, SAMPLING), [1, 2], rig.source))
    assert result.meta == {"spec_num_draft_tokens": 36, "spec_num_accepted_tokens": 12}
