"""A store write that takes as long as the test likes, or fails halfway."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from prefix_ledger import errors
from prefix_ledger.client.worker.operations import fragment
from prefix_ledger.gc import collect
from prefix_ledger.stores.directory import DirectoryStore
from tests.support.job import ask, generate
from tests.support.processes import wait_until


@pytest.fixture
def stuck(job, monkeypatch):
    """Runs an action on another thread, until its write of a pack hangs. `stuck.let_go()` ends that."""
    put, armed, entered, released = DirectoryStore.put, [], threading.Event(), threading.Event()

    def slow(store, name, data):
        if name.startswith(".packs/") and armed and armed.pop():
            entered.set()
            assert released.wait(120)
        return put(store, name, data)

    def start(action, *arguments):
        armed.append(True)
        future = pool.submit(action, *arguments)
        assert entered.wait(120)
        return future

    monkeypatch.setattr(DirectoryStore, "put", slow)
    start.let_go = released.set
    with ThreadPoolExecutor() as pool:
        yield start
        released.set()


@pytest.mark.parametrize("write", ["flush", "seal"])
def test_it_holds_up_no_other_rollout(job, stuck, write):
    shard, slow, other = job.start("a", "b")
    call = generate(ask(slow), 1)
    writing = stuck(shard.flush) if write == "flush" else stuck(call.seal, "stop")
    generate(ask(other), 2).seal("stop", complete=True)
    assert (job.run.completed(), writing.done()) == (["b"], False)
    stuck.let_go()
    writing.result()
    assert job.column("SELECT tokens FROM ledger.calls WHERE rollout = 'a'") == [1]


def test_a_checkpoint_falls_back_to_the_durable_prefix(job, stuck, monkeypatch):
    shard, rollout = job.start()
    call = generate(ask(rollout), 1)
    shard.flush()
    generate(call, 2)
    flushing = stuck(shard.flush)
    monkeypatch.setattr(fragment, "_PATIENCE_SECONDS", 0.05)
    shard.watch(lambda: b"state")
    checkpoint = job.run.prepare(0)
    checkpoint.commit()
    assert (checkpoint.status().fell_back, flushing.done()) == (1, False)
    job.launch()
    assert ask(job.join().rollouts()[0]).ids == [1]


def test_it_hides_no_fence(job, stuck):
    shard, rollout = job.start()
    call = generate(ask(rollout, max_tokens=10**6), 1)
    flushing = stuck(shard.flush)
    job.launch()
    with pytest.raises(errors.StaleLaunch):
        wait_until(lambda: call.append([1], [0.0]))
    assert isinstance(flushing.exception(120), errors.StaleLaunch)


def test_drain_and_close_keep_their_deadlines(job, stuck, monkeypatch, caplog):
    shard, rollout = job.start()
    generate(ask(rollout), 1)
    stuck(shard.flush)
    monkeypatch.setattr(fragment, "GRACE_SECONDS", 0)
    assert shard.drain(timeout=0.1) is False
    shard.close(timeout=0.1)
    assert "closes with tokens that are not durable" in caplog.text


def test_a_chunk_that_its_seal_overtook_is_collected(job, stuck, url):
    shard, rollout = job.start()
    call = generate(ask(rollout), 1)
    flushing = stuck(shard.flush)
    assert generate(call, 2).seal("stop").ids == [1, 2]
    stuck.let_go()
    flushing.result()
    collect(url)
    assert (job.packs("chunk"), job.events("refused")) == ([], [])


def test_two_seals_of_one_call_give_one_result(job, stuck):
    _, rollout = job.start()
    call = generate(ask(rollout), 1)
    first = stuck(call.seal, "stop")
    with pytest.raises(errors.AlreadySealed):
        generate(call, 2)
    threading.Timer(0.1, stuck.let_go).start()
    assert call.seal("stop").ids == first.result().ids == [1]
    assert len(job.events("seal")) == 1


@pytest.mark.parametrize("landed", [False, True])
@pytest.mark.parametrize("kind", ["chunk", "terminal"])
def test_a_write_that_fails_halfway_leaves_no_pack_that_nothing_frees(job, url, monkeypatch, kind, landed):
    shard, *rollouts = job.start("a", "b", "c")
    calls = [generate(ask(rollout), 1) for rollout in rollouts]
    monkeypatch.setattr(shard._writer.run.folder(), "_pack_bytes", 1)
    put, fails = DirectoryStore.put, iter([False, True])

    def second_fails(store, name, data):
        if name.startswith(".packs/") and next(fails, False):
            if landed:
                put(store, name, data)
            raise errors.StoreUnreachable("no answer")
        return put(store, name, data)

    monkeypatch.setattr(DirectoryStore, "put", second_fails)
    write = shard.flush if kind == "chunk" else lambda: shard.seal(dict.fromkeys(calls, "stop"))
    with pytest.raises(errors.StoreUnreachable):
        write()
    assert job.column("SELECT tokens FROM ledger.calls WHERE tokens > 0") == [1]
    write()
    wait_until(lambda: len(job.events("condemn")) == landed)
    collect(url)
    assert (len(job.packs(kind)), job.column("SELECT tokens FROM ledger.calls")) == (3, [1, 1, 1])
