"""The client under threads, asyncio, pickling and fork."""

import asyncio
import inspect
import multiprocessing
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

import prefix_ledger
from prefix_ledger import AsyncLedger, errors
from tests.support.job import PROMPT, ask, generate
from tests.support.processes import run


def test_threads_generate_while_checkpoints_and_flushes_go_on(job):
    shard, *rollouts = job.start(*(f"r{n}" for n in range(16)), flush_seconds=0.01, flush_tokens=3)
    shard.watch()

    def converse(rollout):
        context = PROMPT
        for turn in range(4):
            call = ask(rollout, f"t{turn}", context, max_tokens=40)
            while call.remaining:
                generate(call, call.tokens + turn)
                if call.tokens % 16 == 0:
                    shard.flush()
            context = context + call.seal("length").ids
        rollout.complete()

    with ThreadPoolExecutor(len(rollouts)) as pool:
        working = [pool.submit(converse, rollout) for rollout in rollouts]
        while not all(each.done() for each in working):
            job.run.prepare(0).commit()
        for each in working:
            each.result()
    batch = job.run.read(job.run.completed())
    assert [[call.ids for call in each.calls] for each in batch] == [[list(range(t, t + 40)) for t in range(4)]] * 16
    assert job.events("refused") == []


def test_concurrent_coroutines_share_transactions(url, job):
    async def work(rollout):
        call = await ask(rollout)
        if not call.done:
            await generate(call, int(rollout.name)).seal("stop")
        await rollout.complete()

    async def state():
        await asyncio.sleep(0)
        return b"state"

    async def main():
        async with await AsyncLedger.connect(url, poll_seconds=0.02) as ledger:
            run = await ledger.start_or_restore("job", ["w0"], job.store)
            await asyncio.gather(*(run.admit(str(number), "w0") for number in range(500)))
            shard = await ledger.join("job", "w0", launch=run.launch)
            shard.watch(state)
            await asyncio.gather(*map(work, await shard.rollouts()))
            await (await run.prepare(0)).commit()
            run = await ledger.start_or_restore("job", ["w0"])
            assert (await ledger.join("job", "w0")).state == b"state"
            return await run.read(await run.completed())

    assert [each.calls[0].ids for each in asyncio.run(main())] == [[number] for number in range(500)]
    assert max(job.column("SELECT count(DISTINCT at) FROM ledger.events GROUP BY type")) < 250


def test_a_cancelled_coroutine_leaves_its_call_sound(url, job):
    async def cancelled(coroutine):
        task = asyncio.ensure_future(coroutine)
        await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    async def main():
        async with await AsyncLedger.connect(url) as ledger:
            shard = await ledger.join("job", "w0")
            [rollout] = await shard.rollouts()
            await cancelled(ask(rollout))
            call, same = await asyncio.gather(ask(rollout), ask(rollout))
            assert call is same
            await cancelled(shard.contribute(2))
            await cancelled(generate(call, 2).seal("stop"))
            assert (await ask(rollout, "t1")).ids == []
            return (await call.seal("stop")).ids

    shard, rollout = job.start()
    generate(ask(rollout), 1)
    job.crash(shard)
    assert asyncio.run(main()) == [1, 2]
    assert job.events("refused") == []


@pytest.mark.parametrize("name", ["Ledger", "Run", "Checkpoint", "Shard", "Rollout", "Call"])
def test_both_clients_have_the_same_methods(name):
    def methods(kind):
        public = (name for name in dir(kind) if not name.startswith("_") and callable(getattr(kind, name)))
        return {name: list(inspect.signature(getattr(kind, name)).parameters) for name in public}

    assert methods(getattr(prefix_ledger, name)) == methods(getattr(prefix_ledger, f"Async{name}")) != {}


def test_handles_results_and_errors_cross_processes(job):
    shard, rollout = job.start()
    generate(ask(rollout), 1).seal("stop")
    rollout.complete()
    checkpoint = job.run.prepare(0)
    shard.contribute(checkpoint)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(job.run.read, "a").result()[0].calls[0].prompt_ids == PROMPT
        assert pool.submit(checkpoint.commit).result() == []
        assert pool.submit(job.ledger.attach, "job").result().live() == ["a"]
        error = pool.submit(job.run.admit, "b", "w9").exception()
    assert (type(error), error.details) == (errors.UnknownShard, {"shard": "w9"})
    assert str(error) == "the run has no shard 'w9'. Use one of the run's shards, or reshard first."
    with pytest.raises(TypeError, match="join there"):
        pickle.dumps(shard)


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_a_forked_child_makes_its_own_connections(job):
    shard, rollout = job.start()

    def child():
        job.run.admit("b", "w0")
        assert job.run.live() == ["a", "b"]
        with pytest.raises(errors.UsageError, match="join in the child"):
            shard.rollouts()
        job.ledger.close()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0
    assert generate(ask(rollout), 1).seal("stop").ids == [1]


def test_closing_flushes(job):
    _, rollout = job.start()
    call = generate(ask(rollout), 1)
    job.ledger.close()
    assert job.column("SELECT tokens FROM ledger.calls") == [1]
    with pytest.raises(errors.UsageError, match="closed"):
        generate(call, 2)


def test_no_repr_or_event_shows_a_token_or_the_password(tcp_url, postgres_server, job):
    with prefix_ledger.Ledger.connect(tcp_url) as job.ledger:
        shard, rollout = job.start()
        call = generate(ask(rollout, prompt=[7654321], sampling={"stop": "CANARY"}), 7654321)
        shown = [job.ledger, job.run, shard, rollout, call, call.seal("stop")]
        rollout.complete()
        shown += job.run.read("a") + job.column("SELECT e::text FROM ledger.events AS e")
    for secret in ("7654321", "CANARY", postgres_server.password):
        assert secret not in repr(shown)


def test_the_client_imports_nothing_heavy():
    script = "import sys; from prefix_ledger import *; print(*sys.modules)"
    loaded = set(run(sys.executable, "-c", script).stdout.split())
    assert "prefix_ledger.client.ledger" in loaded
    assert not loaded & {"torch", "ray", "alembic", "typer", "numpy"}
