"""A flush of many calls goes in parts, each stored while the one before it is recorded."""

import threading

import pytest

from prefix_ledger import errors
from prefix_ledger.audit.verify.verifier import verify
from prefix_ledger.client.worker.operations import flush
from prefix_ledger.postgres.write.journal import Journal
from prefix_ledger.stores.run_folder import RunFolder
from tests.support.job import ask, generate
from tests.support.processes import wait_until

TOKENS = "SELECT tokens FROM ledger.calls ORDER BY rollout"


@pytest.fixture
def running(job, monkeypatch):
    """A shard and its five calls, which make three parts."""
    monkeypatch.setattr(flush, "CALLS_A_PART", 2)
    shard, *rollouts = job.start(*"abcde")
    return shard, [generate(ask(rollout), n) for n, rollout in enumerate(rollouts, 1)]


def before_write(monkeypatch, nth, action):
    write, writes = RunFolder.write, []

    def writing(folder, kind, *arguments):
        writes.append(kind)
        if len(writes) == nth:
            action()
        return write(folder, kind, *arguments)

    monkeypatch.setattr(RunFolder, "write", writing)


def test_each_call_keeps_its_tokens_and_versions(job, running):
    shard, calls = running
    for call in calls[1:4]:
        generate(call, 9, weight_version=1)
    shard.flush()
    assert (job.column(TOKENS), len(job.packs("chunk"))) == ([1, 2, 2, 2, 1], 3)
    _, *rollouts = job.crash(shard, weight_version=1)
    results = [ask(rollout, weight_version=1).seal("stop") for rollout in rollouts]
    assert [each.ids for each in results] == [[1], [2, 9], [3, 9], [4, 9], [5]]
    assert [each.versions for each in results] == [[0], [0, 1], [0, 1], [0, 1], [0]]


def test_a_store_that_fails_halfway_leaves_the_earlier_parts_durable(job, running, monkeypatch):
    def fail():
        raise errors.StoreUnreachable("the disk is full")

    shard, _ = running
    before_write(monkeypatch, 2, fail)
    with pytest.raises(errors.StoreUnreachable):
        shard.flush()
    assert job.column(TOKENS) == [1, 1, 0, 0, 0]
    shard.flush()
    assert (job.column(TOKENS), len(job.events("cut"))) == ([1] * 5, 5)


def test_a_part_that_was_stored_ahead_of_an_outage_is_condemned(job, running, monkeypatch, url):
    def unreachable(journal, commands):
        raise errors.DatabaseUnreachable("it is down")

    shard, _ = running
    with monkeypatch.context() as outage:
        outage.setattr(Journal, "apply", unreachable)
        with pytest.raises(errors.DatabaseUnreachable):
            shard.flush()
    wait_until(lambda: job.column("SELECT count(*) FROM ledger.protection WHERE kind = 'orphan'") == [2])
    shard.flush()
    assert (job.column(TOKENS), len(job.events("cut"))) == ([1] * 5, 5)
    assert verify("job", url, store=True).ok


def test_a_call_of_a_later_part_may_be_sealed_meanwhile(job, running, monkeypatch):
    shard, calls = running
    sealing = threading.Thread(target=calls[4].seal, args=["stop"])
    before_write(monkeypatch, 1, lambda: (sealing.start(), sealing.join()))
    shard.flush()
    assert [cut["rollout"] for cut in job.events("cut")] == list("abcd")
    assert (calls[4].result.ids, job.events("condemn"), job.events("refused")) == ([5], [], [])
