"""What one pass deletes, and what it must not."""

import shutil
import threading

import pytest
from psycopg.conninfo import make_conninfo

from prefix_ledger.core.errors import UnknownRun, UsageError
from prefix_ledger.gc import Collector, collect
from prefix_ledger.gc.deleter import Deleter
from prefix_ledger.gc.sweep import Sweep
from prefix_ledger.postgres.queries.collector import START, Candidates, CollectionQueries
from prefix_ledger.postgres.write.journal import Journal
from prefix_ledger.stores.directory import DirectoryStore
from prefix_ledger.stores.pack import Writer
from prefix_ledger.stores.run_folder import RunFolder
from tests.support.jobs.collected_job import jobs, pack_file


@pytest.fixture
def start(url, tmp_path):
    with jobs(url, tmp_path / "store") as start:
        yield start


@pytest.fixture
def job(start):
    return start()


@pytest.fixture
def gc(url):
    def one_pass(problems=(), **options):
        (report,) = collect(url, "r", **options)
        assert set(report.problems) == set(problems), report.problems
        return report

    return one_pass


@pytest.fixture
def small_pages(monkeypatch):
    for module in ("sweep", "packs", "deleter"):
        monkeypatch.setattr(f"prefix_ledger.gc.{module}.PAGE", 4)


def age_events(sql, job, seconds):
    shutil.rmtree(job.path / ".reached", ignore_errors=True)  # a mark knows its event by its time
    with sql.transaction():
        sql.execute("ALTER TABLE ledger_state.events DISABLE TRIGGER USER")
        sql.execute("UPDATE ledger_state.events SET at = at - make_interval(secs => %s)", [seconds])


def test_only_unprotected_keys_go_and_an_idle_pass_appends_nothing(job, gc):
    job.running(job.files("running"))
    in_checkpoint = job.running(job.files("in-checkpoint"))
    job.checkpoint(*job.files("state"))
    job.retire(in_checkpoint)
    job.sealed(job.files("a/1", "a/2"), *job.files("terminal"))
    report = gc()
    assert (report.keys_freed, report.bytes_freed, report.kept) == (2, 20, {})
    assert job.stored() == {"running", "in-checkpoint", "state", "terminal"}
    assert {key for key, state in job.states().items() if state == "deleted"} == {"a/1", "a/2"}

    position = job.position()
    assert gc().keys_freed == 0
    assert job.position() == position

    job.checkpoint()
    assert gc().bytes_freed == 20  # the state's size is not in the ledger
    assert job.stored() == {"running", "terminal"}


def test_a_key_revived_after_it_was_read_is_kept(job, gc, monkeypatch):
    job.running(job.files("needed"))
    job.garbage(job.files("garbage"))
    monkeypatch.setattr(Sweep, "candidates", lambda self: [Candidates({"garbage": 1, "needed": 1}, {}, START)])
    assert gc().kept == {"protected": 1}
    assert job.stored() == {"needed"}


def test_candidates_and_authorised_are_all_that_protects_a_key(job, gc, monkeypatch):
    """The drill's own test relies on these two names."""
    job.running(job.pack(2))
    every_key = "SELECT key, bytes FROM ledger_state.keys WHERE run = :run ORDER BY key"

    def candidates(self):
        return [Candidates(dict(map(tuple, self._queries._rows(every_key))), {}, START)]

    monkeypatch.setattr(Sweep, "candidates", candidates)
    monkeypatch.setattr(Deleter, "authorised", lambda self, keys: set(keys))
    gc(problems=["not_condemned"])
    assert job.stored() == set()


@pytest.mark.parametrize("packed", [False, True])
def test_chunks_stay_while_their_terminal_row_is_missing(job, gc, sql, packed):
    chunks = job.pack(2) if packed else job.files("1", "2")
    (terminal,) = job.pack(1, "terminal") if packed else ["terminal"]
    if packed:
        path = job.path / pack_file(terminal)
        path.write_bytes(path.read_bytes()[:-1])
    rollout = job.sealed(chunks, terminal)
    job.send("complete", rollout=rollout, attempt=1, calls=["c"])
    position = job.position()
    assert gc(problems=["terminal_missing"]).kept == {"terminal_missing": 2}
    assert job.position() == position
    assert sql.execute("SELECT terminal_missing FROM ledger.collectors").fetchall() == [(2,)]

    job.send("supersede", rollout=rollout, attempt=1, carry=True)  # the seal is no longer the only ground
    assert gc().keys_freed == 2
    assert sql.execute("SELECT terminal_missing, error FROM ledger.collectors").fetchall() == [(0, None)]


def test_a_terminal_row_that_another_collector_has_just_freed_is_no_loss(job, gc, monkeypatch):
    rollout = job.sealed(job.files("1", "2"), *job.files("terminal"))

    def overtaken(folder, keys):
        monkeypatch.setattr(RunFolder, "present", present)
        job.retire(rollout)
        assert gc().keys_freed == 3
        return present(folder, keys)

    present = RunFolder.present
    monkeypatch.setattr(RunFolder, "present", overtaken)
    assert (gc().kept, job.stored()) == ({}, set())


def test_a_pack_waits_for_its_last_member_without_events_or_reads(job, gc, monkeypatch):
    keys = job.pack(12)
    job.garbage(keys[:-1])
    last = job.running(keys[-1:])
    report = gc()
    assert (report.keys_condemned, report.keys_freed, report.kept) == (11, 0, {"awaiting_delete": 11})

    position, reads, read = job.position(), [], DirectoryStore.read
    monkeypatch.setattr(DirectoryStore, "read", lambda self, ranges: reads.extend(ranges) or read(self, ranges))
    gc()
    assert job.position() == position
    assert {wanted.name for wanted in reads} == {".run"}

    size = (job.path / pack_file(keys[0])).stat().st_size
    job.retire(last)
    report = gc()
    assert (report.keys_freed, report.bytes_freed, report.kept) == (12, size, {})
    assert job.stored() == set()
    assert job.states() == dict.fromkeys(keys, "deleted")


@pytest.mark.parametrize("ending", ["join", "restore", "finish"])
def test_unrecorded_members_and_packs_go_once_their_writer_is_over(job, gc, ending):
    partly, never = job.pack(3), job.pack(2)
    job.garbage(partly[:2])
    leftover = f".packs/.{never[0].partition('#')[0]}.{'0' * 16}.partial"
    job.files(leftover)
    of_a_later_launch = job.pack(1, writer=Writer(3, "w", 1))
    before = job.stored()
    assert gc().keys_freed == 0
    assert job.stored() == before

    endings = {"join": job.join, "restore": lambda: job.restore(from_scratch=True)}
    endings.get(ending, lambda: job.send("finish"))()
    successors = [] if ending == "finish" else job.pack(1)
    assert gc().keys_freed == 5
    assert job.stored() == {pack_file(key) for key in of_a_later_launch + successors}
    assert job.states() == dict.fromkeys(partly + never, "deleted")


def test_what_a_live_writer_condemned_itself_is_deleted(job, gc):
    job.send("condemn", keys=[*job.pack(2), *job.files("refused")])
    assert gc().keys_freed == 3
    assert job.stored() == set()


def test_plain_orphans_go_only_from_a_finished_run_and_unknown_files_never(job, gc, start):
    job.files("orphan", "deep/er/orphan", ".notes", ".packs/readme", "back\\slash")
    inner = start("inner", store=job.path / "nested")
    inner.running(inner.files("needed"))
    job.restore(from_scratch=True)
    assert gc().keys_freed == 0
    job.send("finish")
    assert gc().keys_freed == 2
    assert job.stored() == {".notes", ".packs/readme", "back\\slash", "nested/inner/.run", "nested/inner/needed"}


def test_a_run_reopened_during_the_listing_keeps_its_plain_files(job, gc, monkeypatch):
    job.send("finish")
    listing = DirectoryStore.list

    def reopen_and_list(self):
        job.restore(from_scratch=True)
        job.files("about-to-be-cut")
        return listing(self)

    monkeypatch.setattr(DirectoryStore, "list", reopen_and_list)
    gc()
    assert (job.stored(), job.states()) == ({"about-to-be-cut"}, {})


def test_a_zombies_late_writes_go_even_under_a_deleted_key(job, gc):
    keys = job.garbage([*job.files("plain"), *job.pack(1)])
    pack = (job.path / pack_file(keys[1])).read_bytes()
    job.send("finish")
    gc()
    job.files("plain", "new")
    job.pack(2)
    (job.path / pack_file(keys[1])).write_bytes(pack)
    assert gc().keys_freed == 3
    assert job.stored() == set()
    assert set(job.states().values()) == {"deleted"}


def test_a_pack_with_a_damaged_index_is_kept_and_holds_up_no_other(job, gc):
    damaged, _ = job.garbage(job.pack(2)), job.garbage(job.pack(2))
    (job.path / pack_file(damaged[0])).write_bytes(b"PLPK")
    assert gc(problems=["payload_corrupt"]).keys_freed == 2
    assert gc(problems=["payload_corrupt"]).problems["payload_corrupt"].count == 1
    assert job.stored() == {pack_file(damaged[0])}


def test_packs_and_lookalike_keys_across_pages(job, gc, small_pages, sql):
    packs = [job.pack(size) for size in (11, 1, 3, 4, 5, 2)]
    lookalikes = job.files(*(f"turn#{n}" for n in range(6)), packs[0][1] + "x")
    job.running([packs[-1].pop(), lookalikes.pop(0)])
    early = [packs[0].pop(), packs[2].pop(), *lookalikes[:2]]
    job.garbage(early)
    job.send("condemn", keys=early)
    job.garbage([key for pack in packs for key in pack] + lookalikes[2:])
    planned, done = gc(dry_run=True), gc()
    assert (done.keys_freed, done.kept) == (30, {"awaiting_delete": 1})
    assert vars(planned) == {**vars(done), "dry_run": True}
    assert job.stored() == {pack_file(packs[-1][0]), "turn#0"}
    assert sql.execute("SELECT max(jsonb_array_length(data->'keys')) FROM ledger.events").fetchone() == (4,)


def test_a_hold_stops_everything_and_appends_nothing(job, gc):
    job.garbage(job.files("collectable", "condemned"))
    job.send("condemn", keys=["condemned"])
    job.pack(1)
    job.send("finish")
    job.send("hold", name="post-mortem", held=True)
    before = job.position(), job.stored()
    assert gc().kept == {"hold": 1, "awaiting_delete": 1}
    assert (job.position(), job.stored()) == before
    job.send("hold", name="post-mortem", held=False)
    gc()
    assert job.stored() == set()


def test_a_hold_set_in_mid_pass_ends_it(job, url, small_pages):
    job.garbage(job.files(*map(str, range(12))))

    def hold_after_a_page(report):
        if report.keys_freed:
            job.send("hold", name="now", held=True)

    with Collector(url) as collector:
        (report,) = collector.collect(progress=hold_after_a_page)
    assert (report.keys_freed, report.kept) == (4, {"hold": 8})


def test_a_dry_run_leaves_no_trace_not_even_a_mark(start, gc, sql):
    job = start(mark=False)
    job.garbage(job.files("a", "b"))
    position = job.position()
    assert gc(dry_run=True).keys_freed == 2
    assert sorted(path.name for path in job.path.iterdir()) == ["a", "b"]
    assert job.position() == position
    assert sql.execute("SELECT FROM ledger.collectors UNION ALL SELECT FROM ledger_state.marked_stores").rowcount == 0
    assert gc().keys_freed == 2
    assert sorted(path.name for path in job.path.iterdir()) == [".reached", ".run"]


def test_min_age_counts_from_when_a_key_became_collectable(job, gc, sql):
    captured = job.running(job.files("captured"))
    job.checkpoint(*job.files("state"))
    job.retire(captured)
    job.garbage(job.files("never-captured"))
    late = job.running(job.files("dies-late"))
    assert gc(min_age=600).kept == {"min_age": 1}

    age_events(sql, job, 700)
    job.retire(late)
    job.checkpoint()  # releases the first
    assert gc(min_age=600).kept == {"min_age": 3}
    assert job.stored() == {"captured", "state", "dies-late"}

    age_events(sql, job, 700)
    job.checkpoint()  # the end of one that never held them starts no new wait
    assert gc(min_age=600).keys_freed == 3


def test_the_redo_log_keeps_its_payloads_through_a_crash_until_a_checkpoint_trims_it(start, gc):
    job = start(redo=True)
    trained = [job.running(job.pack(70)), job.sealed(job.files("chunk"), *job.files("output"))]
    for crashed in (False, True):
        if crashed:
            job.restore(forward=True)
        for rollout in trained:
            job.retire(rollout)
        gc()
        assert [key for key, state in job.states().items() if state != "protected"] == ["chunk"]
        assert len(job.stored()) == 2
    job.checkpoint()
    assert (gc().keys_freed, job.stored()) == (71, set())


@pytest.mark.parametrize("trimming", ["commit", "rollback", "finish"])
def test_min_age_and_the_backlogs_age_count_from_when_a_key_left_the_redo_log(start, gc, sql, trimming):
    job = start(redo=True)
    job.checkpoint()
    job.garbage(job.files("retired"))
    job.send("abort", checkpoint=job.send("prepare", weight_version=0)["checkpoint"])
    age_events(sql, job, 700)
    {"commit": job.checkpoint, "rollback": job.restore, "finish": lambda: job.send("finish")}[trimming]()
    assert gc(min_age=600).kept == {"min_age": 1}
    assert CollectionQueries(job.database, 1).usage().oldest_collectable_age < 600

    age_events(sql, job, 700)
    job.restore()  # a later trimming starts no new wait
    assert 600 < CollectionQueries(job.database, 1).usage().oldest_collectable_age < 1300
    assert gc(min_age=600).keys_freed == 1


def test_min_age_counts_from_the_end_of_an_orphans_writer(job, gc, sql):
    job.files("plain")
    for end in (job.join, lambda: job.restore(from_scratch=True), lambda: job.send("finish")):
        (key,) = job.pack(1)
        age_events(sql, job, 700)
        end()
        assert gc(min_age=600).keys_freed == 0
        age_events(sql, job, 700)
        assert "plain" in job.stored()
        gc(min_age=600)
        assert pack_file(key) not in job.stored()
    assert job.stored() == set()


def test_what_will_not_delete_is_retried_without_events_and_holds_up_nothing(job, url, sql, monkeypatch):
    job.files("stuck/inside")
    pack = job.pack(2)
    job.garbage(["stuck", *pack, *job.files("a", "z")])
    delete = DirectoryStore.delete
    with Collector(url) as collector:
        with monkeypatch.context() as patch:
            refusing = {pack_file(pack[0]): "read-only"}
            patch.setattr(
                DirectoryStore, "delete", lambda s, names: refusing if names == [*refusing] else delete(s, names)
            )
            (first,) = collector.collect()
            position = job.position()
            (second,) = collector.collect()
        assert (first.keys_freed, first.kept) == (2, {"awaiting_delete": 3})
        assert first.problems["delete_failed"].count == second.problems["delete_failed"].count == 2
        assert job.position() == position
        assert sql.execute("SELECT error FROM ledger.collectors").fetchone()[0].startswith("delete_failed: ")

        shutil.rmtree(job.path / "stuck")
        (third,) = collector.collect()
    assert (third.keys_freed, third.problems, job.stored()) == (3, {}, set())


def test_no_symlink_leads_out_of_the_folder(job, gc, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "precious").write_text("x")
    (job.path / "folder").symlink_to(outside)
    (job.path / "link").symlink_to(outside / "precious")
    job.garbage(["folder/precious", "link"])
    job.send("finish")
    gc(problems=["delete_failed"])
    assert (outside / "precious").read_text() == "x"
    assert job.states() == {"folder/precious": "condemned", "link": "deleted"}


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize("fault", ["foreign", "unmounted"])
def test_a_folder_that_is_not_the_runs_is_left_alone(start, gc, fault, marked, dry_run):
    job = start(mark=marked)
    job.garbage(job.files("a"))
    if fault == "foreign":
        (job.path / ".run").write_text("another run\n")
    else:
        shutil.rmtree(job.path)
    gc(problems=["wrong_store"], dry_run=dry_run)
    assert job.states() == {"a": "collectable"}
    assert job.stored() == {"a"} if fault == "foreign" else not job.path.exists()


def test_an_empty_folder_does_not_finish_condemned_keys(start, gc):
    job = start(mark=False)
    job.send("condemn", keys=["a"])
    gc(problems=["wrong_store"])
    assert job.states() == {"a": "condemned"}


def test_a_store_that_vanishes_in_mid_pass_records_no_deletion(job, gc, monkeypatch):
    job.garbage(job.files("a"))
    delete = DirectoryStore.delete

    def unmount_and_delete(self, names):
        job.path.rename(job.path.with_name("elsewhere"))
        return delete(self, names)

    monkeypatch.setattr(DirectoryStore, "delete", unmount_and_delete)
    gc(problems=["store_unreachable"])
    assert job.states() == {"a": "condemned"}


def test_each_run_gets_its_own_report(start, url, sql, monkeypatch):
    archived, crashing, good = start("a-archived"), start("b-crashing"), start("d-good")
    start("c-storeless", store=None).garbage(["a"])
    for job in (archived, crashing, good):
        job.garbage(job.files("a"))
    sql.execute("UPDATE ledger_state.runs SET mode = 'archived' WHERE name = 'a-archived'")
    delete = DirectoryStore.delete

    def crash_in_one(self, names):
        if "crashing" in str(self):
            raise RuntimeError("password=hunter2")
        return delete(self, names)

    monkeypatch.setattr(DirectoryStore, "delete", crash_in_one)
    reports = collect(url)
    assert [(report.skipped, list(report.problems), report.keys_freed) for report in reports] == [
        ("archived", [], 0),
        (None, ["unexpected"], 0),
        ("no_store", [], 0),
        (None, [], 1),
    ]
    assert "hunter2" not in repr(reports)
    assert archived.stored() == {"a"}


def test_a_collector_that_saw_the_log_shrink_stays_away_from_the_run(job, url, sql):
    job.garbage(job.files("a"))
    job.send("hold", name="h", held=False)
    with Collector(url) as collector:
        collector.collect(dry_run=True)
        sql.execute("ALTER TABLE ledger_state.events DISABLE TRIGGER USER")
        sql.execute("DELETE FROM ledger_state.events WHERE op = 'hold'")
        assert list(collector.collect()[0].problems) == ["history_rewound"]
        with Journal(job.database) as unaware:
            unaware.apply([{"op": "hold", "run": "r", "name": "h", "held": False}] * 3)
        assert list(collector.collect()[0].problems) == ["history_rewound"]
    assert job.stored() == {"a"}


def test_wrong_arguments(job, url):
    with pytest.raises(UnknownRun):
        collect(url, "nope")
    for min_age in (-1, float("nan"), float("inf"), "10m", None):
        with pytest.raises(UsageError, match="min_age"):
            collect(url, min_age=min_age)
    with pytest.raises(UsageError, match="interval"):
        Collector(url).watch(threading.Event(), 0)


def test_the_collectors_role_is_enough(start, url, sql):
    job = start(mark=False)
    job.sealed(job.files("chunk"), *job.files("terminal"))
    job.files("orphan")
    job.send("finish")
    as_collector = make_conninfo(url, options="-c role=prefix_ledger_collector")
    reports = [*collect(as_collector, min_age=600), *collect(as_collector)]
    assert [(report.keys_freed, report.problems) for report in reports] == [(0, {}), (3, {})]
    assert sql.execute("SELECT error FROM ledger.collectors").fetchall() == [(None,)]
