"""A database that has lost events: those who saw them notice, and the store tells those who did not."""

import json
import os

import pytest

from prefix_ledger import errors
from prefix_ledger.audit.live.doctor import examine
from prefix_ledger.audit.verify.verifier import verify
from prefix_ledger.client.restore import high_water
from prefix_ledger.gc import Collector, collect
from prefix_ledger.stores.directory import DirectoryStore
from tests.support.jobs.collected_job import jobs
from tests.support.jobs.steady_job import SteadyJob
from tests.support.jobs.steady_roles import RUN
from tests.support.journals import journal_on
from tests.support.operations import login
from tests.support.processes import wait_until
from tests.support.services.servers import Backup


@pytest.fixture
def back_up(postgres_server, database, tmp_path):
    return lambda: Backup(postgres_server, database, tmp_path / "dump")


@pytest.fixture
def bare_job(url, tmp_path):
    with jobs(url, tmp_path / "store") as start:
        yield start(RUN)


def marks(store):
    return sorted(int(path.name.partition("-")[0]) for path in store.glob(f"{RUN}/.reached/[0-9]*"))


def store_check(url):
    return next(check for check in examine(url) if check.check == "store")


def write_past(url, position):
    """`apply` knows nothing of the store."""
    with journal_on(url) as journal:
        journal.apply([{"op": "condemn", "run": RUN, "keys": []}] * position)


def test_under_a_job_until_an_operator_accepts_the_loss(url, tmp_path, back_up, cli):
    with SteadyJob(url, tmp_path) as job:
        job.start()
        pinned = wait_until(lambda: pin_the_head(job))
        backup = back_up()
        job.carries_on()
        job.carries_on()
        backup.restore()

        wait_until(lambda: not job.trainer.is_training() and "history_rewound" in job.collector_problems())
        wait_until(lambda: any(kind == "HistoryRewound" for kind, _ in job.failures()))
        job.kill()
        job.take_failures()
        packs, reached = job.packs(), marks(job.store)[-1]
        assert job.value("SELECT position FROM ledger.runs") < reached

        for overgrown in (False, True):
            if overgrown:
                write_past(url, reached)
            position = job.value("SELECT position FROM ledger.runs")
            for options in ({}, {"dry_run": True}):
                assert list(collect(url, **options)[0].problems) == ["history_rewound"]
            with pytest.raises(errors.HistoryRewound, match="another event" if overgrown else "now ends at"):
                job.new_trainer().launch()
            with pytest.raises(errors.HistoryRewound):
                job.new_worker("w0").join("w0", 1)
            assert [fault.position for fault in job.verify().faults if fault.check == "log"] == [reached]
            assert store_check(login(url, "auditor")).result == "fault"
            assert (job.packs(), job.value("SELECT position FROM ledger.runs")) == (packs, position)

        unasked = cli("accept-loss", RUN)
        assert (unasked.returncode, store_check(url).result) == (2, "fault")
        assert f"position {reached}" in unasked.stderr
        assert json.loads(cli("accept-loss", RUN, "--yes", "--json").stdout)["loss"]["reached"] == reached
        assert ([report.problems for report in collect(url)], job.packs()) == ([{}], packs)
        assert pinned in job.verify().store.restorable

        job.start(collectors=0, checkpoint=pinned)
        commits = job.trainer.attribute("commits")
        job.until(lambda: job.trainer.attribute("commits") > commits + 1)  # the damaged checkpoints are released
        with journal_on(url) as journal:
            unhold = {"op": "hold", "run": RUN, "name": "lost-history", "held": False}
            assert job.rows("SELECT name FROM ledger.holds") == [("lost-history",)]
            journal.apply([unhold, {"op": "pin", "run": RUN, "checkpoint": pinned, "pinned": False}])
        job.new_collector()
        job.ends_well(undisturbed=False)


def pin_the_head(job):
    head = job.value("SELECT head FROM ledger.runs")
    with journal_on(job.url) as journal:
        return journal.apply([{"op": "pin", "run": RUN, "checkpoint": head, "pinned": True}])[0]["ok"] and head


@pytest.mark.parametrize("lost", ["a commit", "a launch"])
def test_the_client_leaves_marks_without_a_collector(job, url, back_up, lost):
    shard, _ = job.start()
    backup = back_up()
    job.save(shard) if lost == "a commit" else job.launch()
    shard.close()
    backup.restore()
    assert list(collect(url)[0].problems) == ["history_rewound"]
    assert [fault.check for fault in verify(RUN, url, store=True).faults] == ["log"]


@pytest.mark.parametrize("may_delete", [True, False])
def test_without_a_collector_a_commit_does_not_grow_and_its_loss_is_noticed(
    job, url, back_up, monkeypatch, caplog, may_delete
):
    event_stamps, asked, refused = high_water.event_stamps, [], []
    monkeypatch.setattr(high_water, "_MARKS_TO_REMOVE", 4)
    monkeypatch.setattr(high_water, "event_stamps", lambda *args: asked.append(len(args[2])) or event_stamps(*args))
    if not may_delete:
        monkeypatch.setattr(
            DirectoryStore, "delete", lambda _, names: refused.extend(names) or dict.fromkeys(names, "AccessDenied")
        )
    shard, _ = job.start()
    kept = []
    for number in range(16):
        if number == 15:
            backup = back_up()
        job.save(shard)
        kept.append(len(marks(job.store)))
    shard.close()
    assert max(asked) == 2
    assert (max(kept), kept[-1], len(refused)) == ((4, 1, 0) if may_delete else (17, 17, 3))
    assert caplog.text.count("until a collector removes them: AccessDenied") == (not may_delete)

    reached = marks(job.store)
    backup.restore()
    write_past(url, reached[-1])
    job.ledger.close()  # the restore has ended its connections
    for attempt in (lambda: job.run.prepare(99), job.launch):
        with pytest.raises(errors.HistoryRewound):
            attempt()
    assert marks(job.store) == reached


def test_old_marks_stay_while_the_new_one_cannot_be_written(job, monkeypatch):
    def refusing(self, name, data):
        if name.startswith(".reached/"):
            raise errors.StoreUnreachable("the disk is full")
        return put(self, name, data)

    put = DirectoryStore.put
    monkeypatch.setattr(high_water, "_MARKS_TO_REMOVE", 1)
    shard, _ = job.start()
    job.save(shard)
    [reached] = marks(job.store)
    monkeypatch.setattr(DirectoryStore, "put", refusing)
    job.save(shard)
    assert marks(job.store) == [reached]


def test_a_backup_that_lost_nothing_is_no_fault(job, url, back_up, cli):
    shard, _ = job.start()
    job.save(shard)
    shard.close()
    back_up().restore()
    assert (collect(url)[0].problems, store_check(url).result) == ({}, "ok")
    assert json.loads(cli("accept-loss", RUN, "--json").stdout) == {"ok": True, "loss": None, "hold": None}


def test_a_commit_stands_where_its_mark_cannot_be_written(job, caplog):
    shard, _ = job.start()
    job.store.rename(job.store.with_name("away"))
    job.save(shard)
    assert job.column("SELECT state FROM ledger.checkpoints") == ["committed"]
    assert "high-water mark" in caplog.text


def test_the_collector_marks_its_condemn_before_it_deletes_and_keeps_one_mark(bare_job, url, monkeypatch):
    store, delete, seen = bare_job.path.parent, DirectoryStore.delete, []

    def deleting(self, names):
        if "garbage" in names[0]:
            seen.append((marks(store)[-1], bare_job.position()))
        return delete(self, names)

    monkeypatch.setattr(DirectoryStore, "delete", deleting)
    for number in range(3):
        bare_job.garbage(bare_job.files(f"garbage-{number}"))
        collect(url)
    assert [marked - position for marked, position in seen] == [0, 0, 0]
    (bare_job.path / ".reached" / ".1-5.0123456789abcdef.partial").touch()
    bare_job.send("hold", name="h", held=True)
    collect(url)
    assert len(os.listdir(bare_job.path / ".reached")) == 1
    assert (marks(store), list(bare_job.folder.objects())) == ([bare_job.position()], [])


def test_a_collector_whose_own_position_survived_deletes_nothing_either(bare_job, url, back_up):
    bare_job.garbage(bare_job.files("garbage"))
    backup = back_up()
    with Collector(url) as idle:
        idle.collect(dry_run=True)
        bare_job.send("hold", name="evidence", held=True)
        collect(url)
        backup.restore()
        assert list(idle.collect()[0].problems) == ["history_rewound"]
    assert bare_job.stored() == {"garbage"}
