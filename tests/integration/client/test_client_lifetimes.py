"""What the client lets go of, and what it must not drop, when work ends or is given up."""

import asyncio
import gc
import signal
import threading
import weakref
from types import SimpleNamespace

import pytest

from prefix_ledger import AsyncLedger, errors
from prefix_ledger.client.batcher import Batcher
from tests.support.job import ask, generate
from tests.support.processes import wait_until


def test_a_complete_rollout_frees_its_tokens_where_the_cycle_collector_is_off(job):
    shard, rollout = job.start()
    gc.disable()  # as many trainers do
    try:
        call = generate(ask(rollout), 1)
        call.seal("stop")
        rollout.complete()
        freed = [weakref.ref(call._state.buffer.ids), weakref.ref(rollout)]
        del call, rollout
        assert shard.rollouts() == []
        assert [each() for each in freed] == [None, None]
    finally:
        gc.enable()


def test_the_sigterm_handler_keeps_no_closed_shard(job):
    previous = signal.getsignal(signal.SIGTERM)
    try:
        shard, rollout = job.start()
        shard.flush_on_sigterm()
        tokens = weakref.ref(generate(ask(rollout), 1)._state.buffer.ids)
        shard.close()
        shard._writer._thread.join()
        del shard, rollout
        wait_until(lambda: gc.collect() >= 0 and tokens() is None)
        assert signal.getsignal(signal.SIGTERM) is previous
    finally:
        signal.signal(signal.SIGTERM, previous)


def test_a_watching_shard_stays_draining_once_it_has_contributed_to_the_last_checkpoint(job):
    shard, _ = job.start()
    shard.watch()
    job.run.prepare(0).commit()
    assert not shard.draining
    job.run.prepare(0, last=True).commit()
    wait_until(lambda: shard.checkpoint_due is None)
    assert shard.draining


def test_callers_in_one_failed_batch_share_no_exception():
    """Through its traceback, one caller would hold the others' frames, and could clear those of a waiting coroutine."""
    queued = threading.Event()

    def apply(commands):
        queued.wait(60)
        raise errors.DatabaseUnreachable("away", {"sqlstate": ""})

    batcher = Batcher(SimpleNamespace(apply=apply, patience=10))
    futures = [batcher.submit([{}]) for _ in range(3)]
    queued.set()
    raised = []
    for future in futures:
        with pytest.raises(errors.DatabaseUnreachable) as caught:
            future.result()
        raised.append(caught.value)
    assert len(set(map(id, raised))) == 3
    assert {(type(error), error.message) for error in raised} == {(errors.DatabaseUnreachable, "away")}


def test_a_contribution_that_was_given_up_is_not_sent_after_a_call_has_begun(url, job):
    busy, go_on = threading.Event(), threading.Event()

    def stall(sender, _):
        busy.set()
        go_on.wait(60)

    async def main():
        async with await AsyncLedger.connect(url) as ledger:
            run = await ledger.start_or_restore("job", ["w0"], job.store)
            await run.admit("a", "w0")
            shard = await ledger.join("job", "w0")
            [rollout], checkpoint, asking = await shard.rollouts(), await run.prepare(0), []

            async def state():
                asking.append(asyncio.ensure_future(ask(rollout)))
                await asyncio.sleep(0)
                next(shard._writer.do(stall, []))
                busy.wait(60)
                asyncio.get_running_loop().call_soon(contributing.cancel)
                return b"no call has begun"

            contributing = asyncio.ensure_future(shard.contribute(checkpoint, state=state))
            with pytest.raises(asyncio.CancelledError):
                await contributing
            go_on.set()
            await asking[0]
            await shard.flush()
            assert (await checkpoint.status()).missing == ["w0"]

    asyncio.run(main())
