"""A call that only its engine knows to be over is never found unfinished with its last token."""

import asyncio

import pytest

from prefix_ledger import AsyncLedger, Retry, errors
from prefix_ledger.engines import Source, Tokens, continue_call
from tests.support.job import PROMPT, ask, generate

STOP = 3  # no setting of the call names it


class Counting(Source):
    async def stream(self, rest):
        for token in range(len(rest.prefix) + 1, 10):
            yield Tokens([token], [-1.0], "stop" if token == STOP else None)
        yield Tokens(finish_reason="length")


def test_a_flush_and_a_checkpoint_leave_it_for_the_seal(job):
    shard, rollout = job.start()
    generate(ask(rollout), 1, 2, STOP, last=True)
    shard.flush()
    _, rollout = job.crash(shard)
    call = ask(rollout)
    assert call.ids == [1, 2]
    assert generate(call, STOP, last=True).seal("stop").ids == [1, 2, STOP]


def test_a_call_whose_seal_was_lost_does_not_run_on_past_its_stop(job, url, failing_writes):
    async def attempt():
        async with await AsyncLedger.connect(url, retry=Retry(timeout=0)) as ledger:
            rollout = await (await ledger.join("job", "w0")).rollout("a")
            return await continue_call(await rollout.call("t0", PROMPT, max_tokens=9), PROMPT, Counting())

    job.launch()
    failing_writes.add("terminal")
    with pytest.raises(errors.StoreUnreachable):
        asyncio.run(attempt())
    failing_writes.clear()
    assert job.column("SELECT tokens FROM ledger.calls") == [2]
    assert asyncio.run(attempt()).ids == [1, 2, STOP]
