"""A small job on the real client, in the test's own process."""

import pytest

from prefix_ledger import Ledger, Retry
from prefix_ledger.core.errors import StoreUnreachable
from prefix_ledger.stores.run_folder import RunFolder

PROMPT = [901, 902, 903]
NO_TIMED_FLUSH = 3600


class Job:
    def __init__(self, ledger, store, sql):
        self.ledger, self.store, self._sql = ledger, store, sql
        self.run = None

    def launch(self, shards=("w0",), **options):
        self.run = self.ledger.start_or_restore("job", shards, self.store, **options)
        return self.run

    def join(self, shard="w0", **options):
        return self.ledger.join("job", shard, launch=self.run.launch, **{"flush_seconds": NO_TIMED_FLUSH, **options})

    def start(self, *rollouts, **options):
        """A shard, and its rollouts."""
        self.launch().admit(rollouts or ["a"], "w0")
        shard = self.join(**options)
        return shard, *shard.rollouts()

    def save(self, *shards, weight_version=0, **options):
        checkpoint = self.run.prepare(weight_version, **options)
        for shard in shards:
            shard.contribute(checkpoint)
        return checkpoint.commit(timeout=0)

    def crash(self, shard, weight_version=0):
        """Takes a checkpoint and restores it. Gives the new shard, and its rollouts."""
        self.save(shard, weight_version=weight_version)
        self.launch()
        shard = self.join()
        return shard, *shard.rollouts()

    def column(self, query, *parameters):
        return [row[0] for row in self._sql.execute(query, parameters or None)]

    def events(self, kind):
        return self.column("SELECT data FROM ledger.events WHERE type = %s ORDER BY position", kind)

    def packs(self, kind):
        return sorted((self.store / "job" / ".packs").glob(f"{kind[0]}-*"))


def ask(rollout, name="t0", prompt=PROMPT, sampling=None, max_tokens=10, **options):
    return rollout.call(name, prompt, sampling, max_tokens=max_tokens, **options)


def generate(call, *ids, **options):
    call.append(ids, [-token / 7 for token in ids], **options)
    return call


@pytest.fixture
def job(url, tmp_path, sql):
    with Ledger.connect(url, retry=Retry(timeout=0), poll_seconds=0.02) as ledger:
        yield Job(ledger, tmp_path / "store", sql)


@pytest.fixture
def failing_writes(monkeypatch):
    """The kinds of pack that the store refuses, for the test to add to and remove from."""
    kinds, write = set(), RunFolder.write

    def unless_failing(folder, kind, writer, members):
        if members and kind in kinds:
            raise StoreUnreachable("the disk is full")
        return write(folder, kind, writer, members)

    monkeypatch.setattr(RunFolder, "write", unless_failing)
    return kinds
