"""When the client and the collector call a store's snapshot hooks."""

import pytest

from prefix_ledger import Ledger, Retry, errors
from prefix_ledger.client.checkpoint import Checkpoint
from prefix_ledger.gc import collect
from prefix_ledger.stores.base import Snapshots
from prefix_ledger.stores.directory import DirectoryStore


class Noted(Snapshots):
    """Notes each call with what the ledger showed at that moment."""

    def __init__(self, sql):
        self.sql, self.calls, self.saved, self.launch, self.failing = sql, [], set(), None, None

    def _note(self, hook, checkpoint):
        if hook == self.failing:
            raise errors.StoreUnreachable(f"{hook} failed")
        (last,) = self.sql.execute("SELECT type FROM ledger.events ORDER BY position DESC LIMIT 1").fetchone()
        self.calls.append((hook, checkpoint, last))

    def save(self, checkpoint, launch):
        self._note("save", checkpoint)
        self.saved.add(checkpoint)

    def check(self, checkpoint):
        self._note("check", checkpoint)

    def load(self, checkpoint, launch):
        self._note("load", checkpoint)
        self.launch = launch

    def loaded(self):
        return self.launch

    def checkpoints(self):
        return set(self.saved)

    def remove(self, checkpoint):
        self._note("remove", checkpoint)
        self.saved.remove(checkpoint)


@pytest.fixture
def hooks(sql, monkeypatch):
    hooks = Noted(sql)
    monkeypatch.setattr(DirectoryStore, "snapshots", lambda store, uid: hooks)
    return hooks


@pytest.fixture
def ledger(url):
    with Ledger.connect(url, retry=Retry(timeout=0.2)) as ledger:
        yield ledger


@pytest.fixture
def run(ledger, hooks, tmp_path):
    return ledger.start_or_restore("job", ["w0"], tmp_path, keep=1)


def contributed(ledger, run, **options):
    checkpoint = run.prepare(0, **options)
    ledger.join("job", "w0").contribute(checkpoint)
    return checkpoint


def test_the_order_of_the_hooks(ledger, run, hooks):
    contributed(ledger, run).commit()
    ledger.start_or_restore("job", ["w0"])
    ledger.start_or_restore("job", ["w0"], from_scratch=True)
    assert hooks.calls == [
        ("load", None, "start"),
        ("save", 1, "fragment"),
        ("check", 1, "commit"),
        ("load", 1, "restore"),
        ("check", None, "restore"),
        ("load", None, "restore"),
    ]


def test_a_failed_save_leaves_the_checkpoint_open(ledger, run, hooks):
    checkpoint, hooks.failing = contributed(ledger, run, label="step-1"), "save"
    for commit in (checkpoint.commit, lambda: ledger.start_or_restore("job", ["w0"], label="step-1")):
        with pytest.raises(errors.StoreUnreachable):
            commit()
        assert checkpoint.status().state == "open"
    hooks.failing = None
    checkpoint.commit()
    assert hooks.saved == {1}


def test_a_fragment_just_after_the_timeout_does_not_commit_unsaved(ledger, run, hooks, monkeypatch):
    checkpoint, shard, wait = run.prepare(0), ledger.join("job", "w0"), Checkpoint._wait

    def overtaken(self, timeout):
        status = yield from wait(self, timeout)
        shard.contribute(checkpoint)
        return status

    monkeypatch.setattr(Checkpoint, "_wait", overtaken)
    with pytest.raises(errors.MissingFragments, match="w0"):
        checkpoint.commit(timeout=0)
    assert (checkpoint.status().state, hooks.saved) == ("aborted", set())


def test_a_failed_check_fences_nothing(ledger, run, hooks):
    hooks.failing = "check"
    with pytest.raises(errors.StoreUnreachable):
        ledger.start_or_restore("job", ["w0"])
    assert ledger.attach("job").launch == 1


def test_no_shard_works_in_a_launch_that_is_not_loaded(ledger, run, hooks):
    hooks.failing = "load"
    with pytest.raises(errors.StoreUnreachable):
        ledger.start_or_restore("job", ["w0"])
    with pytest.raises(errors.StoreUnreachable, match="not loaded the store for launch 2"):
        ledger.join("job", "w0")
    hooks.failing = None
    ledger.start_or_restore("job", ["w0"])
    assert ledger.join("job", "w0").launch == 3


def test_the_collector_removes_only_the_snapshots_of_ended_checkpoints(ledger, run, hooks, url):
    contributed(ledger, run).commit()
    contributed(ledger, run).commit()
    run.prepare(0).abort()
    run.prepare(0)
    hooks.saved |= {3, 4, 99}
    collect(url, dry_run=True)
    collect(url, min_age=3600)
    ledger.apply([{"op": "hold", "run": "job", "name": "inquiry", "held": True}])
    collect(url)
    ledger.apply([{"op": "hold", "run": "job", "name": "inquiry", "held": False}])
    hooks.failing = "remove"
    assert list(collect(url)[0].problems) == ["delete_failed"]
    assert hooks.saved == {1, 2, 3, 4, 99}
    hooks.failing = None
    assert collect(url)[0].problems == {}
    assert hooks.saved == {2, 4, 99}
