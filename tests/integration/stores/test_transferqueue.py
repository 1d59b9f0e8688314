"""The tq:// store on a real TransferQueue."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
import ray
import transfer_queue as tq

from prefix_ledger import Ledger, Retry, errors, open_job
from prefix_ledger.client.restore.snapshots import save
from prefix_ledger.gc import collect
from prefix_ledger.integrations.ray import start_collector
from prefix_ledger.stores.base import Range
from prefix_ledger.stores.contract import StoreContract
from prefix_ledger.stores.registry import open_store
from prefix_ledger.stores.run_folder import HIGH_WATER, MARK
from tests.support.jobs.tq_job import LENGTH, Job, start_queue
from tests.support.processes import ROOT, run, run_cli, wait_until
from tests.support.services.ray_cluster import ray_cluster
from tests.support.services.servers import Backup

pytestmark = pytest.mark.isolated

PARTITION = "prefix-ledger/job"


@pytest.fixture(scope="module")
def twice_killed(module_url, tmp_path_factory):
    """What two launches reported, each just before its whole cluster was killed."""
    store, reports = f"tq://{tmp_path_factory.mktemp('snapshots')}", []
    for _ in range(2):
        with ray_cluster("--num-cpus=4") as cluster:
            job = cluster.spawn(
                sys.executable, "-m", "tests.support.jobs.tq_job", module_url, store, stdout=subprocess.PIPE
            )
            reports.append(json.loads(next(line for line in job.stdout if line.startswith("{"))))
    return store, reports


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster("--num-cpus=4") as cluster, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_ADDRESS", cluster.address)
        start_queue(units=1)
        yield cluster
        ray.shutdown()


def lose_the_queue():
    """Leaves it as a new cluster would have it."""
    client = tq.get_client()
    for partition in client.get_partition_list():
        client.clear_partition(partition)


@pytest.fixture
def store_location(cluster, tmp_path):
    lose_the_queue()
    return f"tq://{tmp_path}"


@pytest.fixture
def ledger(url):
    with Ledger.connect(url, retry=Retry(timeout=0.5)) as ledger:
        yield ledger


@pytest.fixture
def job(ledger, store_location):
    job = Job(ledger, store_location)
    job.advance(a=10, b=12, c=14)
    return job


def packs():
    return {name for name in tq.kv_list(PARTITION).get(PARTITION, {}) if not name.startswith((MARK, HIGH_WATER))}


def snapshots(folder):
    return sorted(path.name for path in folder.glob("job/*/*"))


def states(url):
    with psycopg.connect(url) as connection:
        return dict(connection.execute("SELECT key, state FROM ledger.protection WHERE run = 'job'").fetchall())


def collect_cleanly(url):
    (report,) = collect(url, "job")
    assert report.problems == {}
    return report


def test_parity_after_the_whole_cluster_is_killed_twice(twice_killed, cluster, module_url, tmp_path):
    store, (first, second) = twice_killed
    assert (first["problems"], second["problems"]) == ([], [])
    assert second["found"] == {"a": 10, "b": 12}
    before = states(module_url)
    assert list(collect(module_url, "job")[0].problems) == ["wrong_store"]
    assert states(module_url) == before

    with Ledger.connect(module_url) as ledger:
        job = Job(ledger, store)
        assert (job.run.launch, job.run.restored.number) == (3, 2)
        assert [shard.state for shard in job.shards] == [b"w0 at 2", b"w1 at 2"]
        assert job.advance(a=LENGTH, c=LENGTH) == {"a": 22, "c": 14}
        unbroken = Job(ledger, tmp_path, "unbroken")
        unbroken.advance(a=LENGTH, b=LENGTH, c=LENGTH)
        assert job.outputs() == unbroken.outputs()
        assert len(job.outputs()) == 3

        # The first checkpoint's states were deleted after the second's snapshot was taken, which has them.
        deleted = {".packs/" + key.partition("#")[0] for key, state in before.items() if state == "deleted"}
        assert deleted & packs()
        collector = run_cli("gc", "job", "--url", module_url)
        assert collector.returncode == 0, collector.stderr
        assert not deleted & packs()
        assert job.outputs() == unbroken.outputs()

        job.run.finish()
        job.run.restored.release()
        collect_cleanly(module_url)
        assert (packs(), set(states(module_url).values())) == (set(), {"deleted"})


class TestContract(StoreContract):
    many = 300  # above the rows of one get

    @pytest.fixture
    def store_location(self, store_location):
        return store_location


def test_a_job_keeps_no_redo_log_and_says_that_it_rolls_back(url, store_location, caplog):
    with open_job("job", url=url, store=store_location, collect=False) as job:
        job.rollout("saved").once("reward", lambda: 1)
        with job.checkpoint(1):
            pass
        job.rollout("later").once("reward", lambda: 2)
        job.retire(["saved", "later"])
        assert set(states(url).values()) == {"protected", "collectable"}
    assert "will roll back to its last checkpoint after a crash: its store is memory" in caplog.text
    lose_the_queue()
    with open_job("job", url=url, store=store_location, collect=False, weight_version=1) as job:
        assert (job.went_forward, job.run.live(), job.rollout("saved").results()) == (False, ["saved"], {"reward": 1})
    assert "rolls back to weight version 1 and reuses no later work, because its store is memory" in caplog.text


def test_a_short_read_names_each_missing_key(store_location):
    store = open_store(store_location, "job")
    for name in "abcde":
        store.put(name, name.encode())
    tq.kv_clear(["b"], PARTITION)
    client = tq.get_client()
    client._run_coroutine(client._mark_clearing_in_controller(client.kv_retrieve_meta("d", PARTITION)))
    a, b, c, d, e = store.read([Range(name) for name in "abcde"])
    assert (a, c, e) == (b"a", b"c", b"e")
    assert (type(b), type(d)) == (errors.PayloadMissing, errors.PayloadMissing)
    assert ("'b'" in str(b), "'d'" in str(d)) == (True, True)


def test_a_row_that_was_overwritten_is_not_returned(store_location):
    store = open_store(store_location, "job")
    store.put("a", b"ours")
    tq.kv_put("a", PARTITION, {"prefix_ledger_bytes": b"else"})
    assert isinstance(store.read([Range("a")])[0], errors.PayloadCorrupt)


def test_rival_deletes_never_hit_a_reused_slot(store_location):
    store = open_store(store_location, "job")
    with ThreadPoolExecutor(5) as pool:
        for n in range(15):
            store.put(f"old/{n}", b"old")
            rivals = [pool.submit(store.delete, [f"old/{n}"]) for _ in range(4)]
            assert store.put(f"new/{n}", b"new")
            assert [rival.result() for rival in rivals] == [{}] * 4
    assert list(store.read([Range(f"new/{n}") for n in range(15)])) == [b"new"] * 15


def test_rows_that_the_trainer_writes_itself_get_custody(job, ledger, url):
    import torch

    tq.kv_put("native", PARTITION, {"ids": torch.arange(5)})
    call = {"run": "job", "launch": 1, "rollout": "d", "attempt": 1, "call": "0"}
    row = {"key": "native", "tokens": 5, "digest": "0" * 64, "weight_version": 0, "finish_reason": "stop"}
    job.run.admit("d", "w0")
    begin = {"op": "begin", **call, "admission": "0" * 64, "prompt_tokens": 1, "max_tokens": 5}
    answers = ledger.apply([begin, {"op": "seal", **call, **row, "prefix_tokens": 0, "prefix_digest": None}])
    assert [answer["ok"] for answer in answers] == [True, True]
    job.prepare().commit()
    lose_the_queue()
    job = Job(ledger, job.run.store)
    collect_cleanly(url)
    assert tq.kv_batch_get("native", PARTITION)["ids"][0].tolist() == [0, 1, 2, 3, 4]
    job.run.retire("d")
    job.prepare().commit()
    collect_cleanly(url)
    assert "native" not in packs()


@pytest.mark.parametrize("checkpointed", [False, True])
def test_an_empty_queue_is_never_all_deleted_yet_the_run_can_start_over(job, ledger, url, checkpointed):
    if checkpointed:
        job.prepare().commit()
    job.run.retire("c", "dropped")
    before, checkpoint = states(url), job.prepare()
    lose_the_queue()
    assert list(collect(url, "job")[0].problems) == ["wrong_store"]
    assert states(url).items() >= before.items()
    with pytest.raises(errors.WrongStore):
        checkpoint.commit()
    assert checkpoint.status().state == "open"

    job = Job(ledger, job.run.store, from_scratch=checkpointed)
    assert (job.run.restored, job.advance(a=LENGTH)) == (None, {"a": 0})
    collect_cleanly(url)
    if checkpointed:
        assert Job(ledger, job.run.store, checkpoint=1).advance(a=11) == {"a": 10}


@pytest.mark.parametrize(("saved", "survives"), [(True, False), (False, True)])
def test_a_label_commits_an_open_checkpoint_whose_payloads_can_be_had(job, ledger, saved, survives):
    checkpoint = job.prepare(label="step-1")
    if saved:
        save(job.run._link, checkpoint.number)
    if not survives:
        lose_the_queue()
    assert Job(ledger, job.run.store, label="step-1").run.restored.number == 1
    lose_the_queue()
    assert Job(ledger, job.run.store).advance(a=11) == {"a": 10}


def test_a_label_does_not_commit_what_was_never_saved_nor_take_an_older_bearer(job, ledger):
    job.prepare(label="latest").commit()
    checkpoint = job.prepare(label="latest")
    lose_the_queue()
    with pytest.raises(errors.CheckpointUnavailable, match="lost its payloads"):
        Job(ledger, job.run.store, label="latest")
    assert (checkpoint.status().state, ledger.attach("job").launch) == ("open", 1)
    assert Job(ledger, job.run.store).run.restored.number == 1


@pytest.mark.parametrize("victim", ["simple_storage/*.pkl", "controller_state.pkl", "prefix-ledger.json"])
def test_a_torn_snapshot_is_refused_before_anything_is_fenced(job, ledger, tmp_path, victim):
    job.prepare().commit()
    (path,) = tmp_path.glob(f"job/*/1/{victim}")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(errors.PayloadCorrupt, match=path.name):
        Job(ledger, job.run.store)
    assert job.advance(a=LENGTH) == {"a": 10}


def test_no_commit_once_someone_else_has_cleared_a_pack(job):
    checkpoint = job.prepare()
    tq.kv_clear(min(packs()), PARTITION)
    with pytest.raises(errors.WrongStore, match="cleared or rolled back 1"):
        checkpoint.commit()
    assert checkpoint.status().state == "open"


def test_a_queue_serves_one_run(job, ledger):
    with pytest.raises(errors.WrongStore, match="one of its own"):
        Job(ledger, job.run.store, "other")
    with pytest.raises(errors.UnknownRun):
        ledger.attach("other")


def test_branches_can_be_restored_in_turn_into_a_queue_that_lives(job, ledger, url):
    first = job.prepare()
    first.commit()
    first.pin()
    job.advance(a=20)
    job.prepare().commit()
    for checkpoint, tokens in [(1, 10), (2, 20), (1, 10)]:
        assert Job(ledger, job.run.store, checkpoint=checkpoint).advance(a=LENGTH) == {"a": tokens}
        collect_cleanly(url)


def test_a_shard_and_the_stores_actor_restart_alone_and_lose_nothing(job, ledger):
    job.prepare().commit()
    job.advance(c=20)
    named = ray.util.list_named_actors(all_namespaces=True)
    (ours,) = (actor for actor in named if actor["name"].startswith("prefix-ledger-"))
    ours = ray.get_actor(**ours)
    pid = ray.get(ours.__ray_call__.remote(lambda _: os.getpid()))
    os.kill(pid, 9)
    assert ray.get(ours.__ray_call__.options(max_task_retries=-1).remote(lambda _: os.getpid())) != pid
    job.shards[1] = ledger.join("job", "w1", launch=1)
    job.rollouts["c"], job.calls = job.shards[1].rollouts()[0], {}
    assert job.advance(c=25) == {"c": 20}
    job.prepare().commit()


def test_a_collector_actor_deletes_while_snapshots_are_taken(job, ledger, url, tmp_path):
    stop, store = threading.Event(), open_store(job.run.store, "job")

    def churn():
        while not stop.is_set():
            store.put("churn", os.urandom(100))
            store.delete(["churn"])

    collector = start_collector("job", url, interval=0.05)
    with ThreadPoolExecutor(1) as pool:
        churning = pool.submit(churn)
        try:
            job.advance(b=LENGTH)
            for number in range(1, 5):
                job.advance(a=10 + number)
                job.prepare().commit()
                wait_until(lambda number=number: snapshots(tmp_path) == [str(number)])
        finally:
            stop.set()
        churning.result()
    wait_until(lambda: "deleted" in states(url).values())
    ray.kill(collector)
    expected = job.outputs()
    lose_the_queue()
    job = Job(ledger, job.run.store)
    assert (job.outputs(), job.advance(a=LENGTH)) == (expected, {"a": 14})


@pytest.mark.parametrize("survives", [True, False], ids=["queue lives", "queue lost"])
def test_a_database_restored_from_a_backup(job, ledger, url, postgres_server, database, cli, tmp_path, survives):
    job.prepare().commit()
    backup = Backup(postgres_server, database, tmp_path / "dump")
    job.advance(a=20)
    job.prepare().commit()
    ledger.close()
    backup.restore()
    if not survives:
        lose_the_queue()
    with Ledger.connect(url) as newcomer:
        with pytest.raises(errors.HistoryRewound):
            Job(newcomer, job.run.store)
        assert cli("accept-loss", "job", "--yes").returncode == 0
        assert snapshots(tmp_path) == ["1"]
        Job(newcomer, job.run.store).prepare().commit()
        assert Job(newcomer, job.run.store).advance(a=20) == {"a": 10}  # and not the lost checkpoint 2's
    assert collect(url)[0].problems == {}


def test_transferqueue_gives_a_save_as_long_as_the_store_waits_for_it(job):
    def limit(_):
        from transfer_queue.storage.managers import simple_storage_manager

        return simple_storage_manager.TQ_SIMPLE_STORAGE_SEND_RECV_TIMEOUT

    named = ray.util.list_named_actors(all_namespaces=True)
    (ours,) = (actor for actor in named if actor["name"].startswith("prefix-ledger-"))
    assert ray.get(ray.get_actor(**ours).__ray_call__.remote(limit)) == 3600


def test_a_snapshot_is_no_larger_than_what_it_holds(job, tmp_path):
    store = open_store(job.run.store, "job")
    for n in range(16):
        store.put(f"large/{n}", os.urandom(2**20))
    job.prepare().commit()
    assert 16 * 2**20 < sum(path.stat().st_size for path in tmp_path.glob("job/*/1/**/*.pkl")) < 17 * 2**20


def test_the_example(cluster, url, tmp_path):
    lose_the_queue()
    command = [sys.executable, ROOT / "examples/transferqueue_store.py", tmp_path]
    outputs = [run(*command, env={"PREFIX_LEDGER_URL": url}) for _ in range(2)]
    assert [output.returncode for output in outputs] == [0, 0], outputs
    assert "found 8 tokens" in outputs[1].stdout


def test_a_dead_storage_unit_or_controller_is_unreachable_and_commits_nothing(job, ledger, monkeypatch):
    """Last, because it ends the queue."""
    monkeypatch.setattr("prefix_ledger.stores.transferqueue.store._SECONDS_TO_ANSWER", 1)
    monkeypatch.setattr("prefix_ledger.stores.transferqueue.store._SECONDS_TO_SAVE_OR_LOAD", 1)
    checkpoint, store = job.prepare(), open_store(job.run.store, "job")
    unit = ray.get_actor("TransferQueueStorageUnit#0")
    os.kill(ray.get(unit.__ray_call__.remote(lambda _: os.getpid())), 9)
    with pytest.raises(errors.StoreUnreachable):
        checkpoint.commit()
    with pytest.raises(errors.StoreUnreachable):
        store.read([Range(MARK)])
    assert checkpoint.status().state == "open"
    ray.kill(ray.get_actor("TransferQueueController", "transfer_queue"))
    wait_until(lambda: not ray.util.list_named_actors(all_namespaces=True), interval=0.5)
    with pytest.raises(errors.StoreUnreachable, match="has no TransferQueue"):
        store.sizes([MARK])
