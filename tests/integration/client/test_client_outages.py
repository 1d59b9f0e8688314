"""The client while its store or database is away."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from prefix_ledger import Ledger, Retry, errors
from tests.support.job import NO_TIMED_FLUSH, ask, generate
from tests.support.processes import wait_until
from tests.support.services.proxy import Proxy


def test_a_failed_flush_fails_no_call_and_no_checkpoint(job, failing_writes, caplog):
    shard, rollout = job.start(flush_seconds=0.05)
    call = generate(ask(rollout), 1)
    shard.flush()
    failing_writes.add("chunk")
    generate(call, 2)
    wait_until(lambda: "tokens are kept: the disk is full" in caplog.text)
    with pytest.raises(errors.StoreUnreachable):
        shard.flush()
    checkpoint = job.run.prepare(0)
    shard.contribute(checkpoint)
    assert (checkpoint.status().cut, checkpoint.status().fell_back) == (0, 1)
    checkpoint.commit()
    failing_writes.clear()
    wait_until(lambda: job.column("SELECT tokens FROM ledger.calls") == [2])
    job.launch()
    assert ask(job.join().rollouts()[0]).ids == [1]


def test_a_seal_that_the_store_failed_can_be_repeated(job, failing_writes):
    _, rollout = job.start()
    call = generate(ask(rollout), 1)
    failing_writes.add("terminal")
    with pytest.raises(errors.StoreUnreachable):
        call.seal("stop")
    failing_writes.clear()
    assert generate(call, 2).seal("stop").ids == [1, 2]


def test_a_seal_outlasts_the_store_and_holds_up_no_checkpoint(url, job, failing_writes, caplog):
    job.launch().admit("a", "w0")
    with Ledger.connect(url, retry=Retry(max_delay=0.05)) as patient, ThreadPoolExecutor() as pool:
        shard = patient.join("job", "w0")
        failing_writes.add("terminal")
        sealing = pool.submit(generate(ask(shard.rollouts()[0]), 1).seal, "stop")
        wait_until(lambda: "trying again" in caplog.text)
        job.save(shard)
        failing_writes.clear()
        assert sealing.result().ids == [1]


@pytest.fixture
def lose_the_answer(job, postgres_server, tcp_url):
    """Gives a shard behind a proxy, and a way to run one action whose COMMIT arrives and is never answered."""
    job.launch().admit("a", "w0")
    with Proxy(postgres_server.port) as proxy:

        def losing(action):
            before = job.column("SELECT count(*) FROM ledger.events")
            proxy.on_receive = lambda data: _cut_if(b"COMMIT\0" in data)
            with pytest.raises(errors.DatabaseUnreachable):
                action()
            proxy.on_receive = lambda data: None
            assert job.column("SELECT count(*) FROM ledger.events") > before

        with Ledger.connect(proxy.url(tcp_url), retry=Retry(timeout=0), poll_seconds=3600) as ledger:
            yield ledger.join("job", "w0", flush_seconds=NO_TIMED_FLUSH), losing


def _cut_if(condition):
    if condition:
        raise Proxy.Cut


def test_a_command_with_no_answer_is_sent_again_before_anything_else(job, lose_the_answer):
    shard, losing = lose_the_answer
    [rollout] = shard.rollouts()
    ask(rollout)
    losing(shard.flush)
    call = generate(ask(rollout), 1)
    losing(shard.flush)
    generate(call, 2)
    shard.flush()
    losing(lambda: call.seal("stop"))
    with pytest.raises(errors.AlreadySealed):
        generate(call, 3)
    assert call.seal("stop").ids == [1, 2]
    losing(rollout.complete)
    rollout.complete()
    types = job.column("SELECT type FROM ledger.events WHERE rollout = 'a' ORDER BY position")
    assert types == ["admit", "begin", "cut", "cut", "seal", "complete"]
    assert job.run.read("a")[0].calls[0].ids == [1, 2]
