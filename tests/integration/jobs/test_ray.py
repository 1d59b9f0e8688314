"""Shards as actors on two nodes."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import ray

from prefix_ledger import Ledger, errors
from prefix_ledger.integrations.ray import ShardActors
from prefix_ledger.integrations.ray.pool import _gpu_share
from tests.support.jobs.tq_job import LENGTH, generate, open_call
from tests.support.processes import ROOT, free_port, run, run_cli, spawn_cli, wait_until
from tests.support.services.ray_cluster import kill_tree, ray_cluster

pytestmark = pytest.mark.isolated


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster("--num-cpus=3") as cluster:
        ray.init(cluster.address, log_to_driver=False)
        yield cluster
        ray.shutdown()


@pytest.fixture
def second_node(cluster):
    node = cluster.add_node("--num-cpus=3", '--resources={"second": 2}')
    wait_until(lambda: "second" in ray.cluster_resources())
    yield node
    kill_tree(node.pid)
    wait_until(lambda: "second" not in ray.cluster_resources())


@pytest.fixture(autouse=True)
def _no_password_in_rays_logs(cluster, postgres_server):
    yield
    logs = [path for path in cluster.folder.rglob("*") if path.is_file()]
    assert any(path.name.startswith("worker-") for path in logs)
    assert [path for path in logs if postgres_server.password.encode() in path.read_bytes()] == []
    tables = [ray._private.state.jobs(), ray._private.state.actors()]
    assert postgres_server.password not in repr(tables)


def paced_work(folder, shard):
    """Generates as far as the test allows, and says what each call had when it was opened."""
    (folder / f"{shard.name}.pid").write_text(str(os.getpid()))
    shard.watch()
    calls, found = {}, {}
    while not (folder / "stop").exists():
        for rollout in shard.rollouts(only_new=True):
            calls[rollout] = open_call(rollout)
            found[rollout.name] = calls[rollout].tokens
        allowed = int(os.readlink(folder / "allowed"))
        for rollout, call in list(calls.items()):
            generate(rollout, call, allowed)
            if allowed == LENGTH:
                calls.pop(rollout).seal("length")
                rollout.complete()
        shard.flush()
        time.sleep(0.1)
    return shard.incarnation, found


def allow(folder, tokens):
    (folder / "next").symlink_to(str(tokens))
    (folder / "next").rename(folder / "allowed")


def outputs(run):
    return {each.name: (each.calls[0].ids, each.calls[0].logprobs) for each in run.read(run.completed())}


def test_an_actor_and_then_a_node_die_and_their_rollouts_continue(second_node, tcp_url, sql, tmp_path):
    nodes = {"second" in node["Resources"]: node["NodeID"] for node in ray.nodes() if node["Alive"]}
    near = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
    options = {
        "stays": {"scheduling_strategy": near(nodes[False], soft=False)},
        "moves": {"scheduling_strategy": near(nodes[True], soft=True)},
        "stranded": {"resources": {"second": 1}},
    }

    def reach(tokens):
        allow(tmp_path, tokens)
        query = "SELECT array_agg(tokens) FROM ledger.calls WHERE run = 'job'"
        wait_until(lambda: sql.execute(query).fetchone()[0] == [tokens] * 3, timeout=300)

    with Ledger.connect(tcp_url) as ledger:
        job = ledger.start_or_restore("job", options, tmp_path / "store")
        for name in options:
            job.admit(f"of-{name}", name)
        allow(tmp_path, 0)
        with ShardActors(ledger, job, partial(paced_work, tmp_path), options.get) as actors:
            reach(10)
            assert (actors.move_stranded(after=3600), actors.results(timeout=0)) == ([], {})
            os.kill(int((tmp_path / "stays.pid").read_text()), signal.SIGKILL)
            reach(20)
            job.prepare(0).commit()
            reach(30)

            kill_tree(second_node.pid)
            rejoined = "SELECT FROM ledger.recoveries WHERE shard = 'moves' AND tokens_recovered = 30"
            wait_until(lambda: sql.execute(rejoined).rowcount, timeout=300)
            assert wait_until(lambda: actors.move_stranded(after=15), interval=0.5) == ["stranded"]
            assert job.shards == ["moves", "stays"]
            reach(LENGTH)
            wait_until(lambda: len(job.completed()) == 3)
            job.prepare(0).commit()
            (tmp_path / "stop").touch()
            assert actors.results() == {
                "stays": (2, {"of-stays": 10}),
                "moves": (2, {"of-moves": 30, "of-stranded": 30}),
            }
        rejoins = "SELECT shard, tokens_recovered FROM ledger.recoveries WHERE type = 'rejoin'"
        assert dict(sql.execute(rejoins).fetchall()) == {"stays": 10, "moves": 30}

        unbroken = ledger.start_or_restore("unbroken", ["w0"], tmp_path / "store")
        unbroken.admit(job.live(), "w0")
        for rollout in ledger.join("unbroken", "w0").rollouts():
            call = open_call(rollout)
            generate(rollout, call, LENGTH)
            call.seal("length")
            rollout.complete()
        assert outputs(job) == outputs(unbroken)


def test_an_actor_of_an_old_launch_is_fenced(tcp_url, tmp_path):
    with Ledger.connect(tcp_url) as ledger:
        old = ledger.start_or_restore("job", ["w0"], tmp_path)
        ledger.start_or_restore("job", ["w0"])
        with ShardActors(ledger, old, repr) as actors, pytest.raises(errors.StaleLaunch):
            actors.results()


def test_generate_outlives_an_actor_and_then_a_node(cluster, second_node, tcp_url, sql, tmp_path):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("".join(f"Prompt {n}\n" for n in range(16)))
    env = {"PREFIX_LEDGER_URL": tcp_url}
    common = ["generate", prompts, "--store", tmp_path / "store", "--max-tokens=400", "--json"]
    unbroken = run_cli(*common, "-o", tmp_path / "unbroken.jsonl", "--model=synthetic", env=env)
    assert unbroken.returncode == 0, unbroken.stderr

    def actors_under(process):
        everyone = psutil.process_iter(["cmdline"])
        actors = {each for each in everyone if "_GenerateActor" in "".join(each.info["cmdline"] or ())}
        return actors.intersection(process.children(recursive=True))

    def everyone_has_a_prefix():
        query = """SELECT count(DISTINCT shard) FROM ledger.calls JOIN ledger.rollouts USING (run, rollout)
                   WHERE run = 'job' AND state = 'running' AND tokens > 0"""
        assert job.poll() is None, job.stderr.read()
        return sql.execute(query).fetchone() == (2,)

    def recoveries():
        query = "SELECT count(*) FROM ledger.recoveries WHERE run = 'job' AND type = 'rejoin' AND tokens_recovered > 0"
        return sql.execute(query).fetchone()[0]

    on_ray = [
        "-o",
        tmp_path / "out.jsonl",
        "--run=job",
        "--model=synthetic:0.03",
        "--shards=2",
        "--ray",
        cluster.address,
    ]
    options = {"env": env, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with spawn_cli(*common, *on_ray, "--checkpoint-every=0.3", "--concurrency=8", **options) as job:
        wait_until(everyone_has_a_prefix, timeout=300)
        # Frozen, it cannot finish its work before its node is killed.
        (distant,) = actors_under(psutil.Process(second_node.pid))
        distant.suspend()
        (local,) = actors_under(psutil.Process()) - {distant}
        local.kill()
        wait_until(lambda: recoveries() == 1, timeout=300)
        kill_tree(second_node.pid)
        stdout, stderr = job.communicate(timeout=600)
    assert job.returncode == 0, stderr
    assert json.loads(stdout)["shard_restarts"] >= 2
    assert recoveries() >= 2
    assert (tmp_path / "out.jsonl").read_bytes() == (tmp_path / "unbroken.jsonl").read_bytes()


@pytest.mark.parametrize(("address", "status"), [("local", 2), (f"127.0.0.1:{free_port()}", 3)], ids=["bad", "away"])
def test_generate_starts_nothing_without_its_cluster(cli, sql, tmp_path, address, status):
    result = cli(
        "generate", ROOT / "examples/prompts.jsonl", "-o", tmp_path / "o", "--model=synthetic", "--ray", address
    )
    assert (result.returncode, "Traceback" in result.stderr) == (status, False)
    assert sql.execute("SELECT count(*) FROM ledger.events").fetchone() == (0,)


@pytest.mark.parametrize(("shards", "gpus", "share"), [(2, 0, 0), (2, 8, 1), (3, 2, 0.5), (6, 1, 0.1666)])
def test_the_shards_of_a_local_model_fit_the_gpus(shards, gpus, share):
    assert _gpu_share(SimpleNamespace(endpoint=None, model="gpt2", shards=shards), gpus) == share
    assert _gpu_share(SimpleNamespace(endpoint="http://server", model="gpt2", shards=shards), gpus) == 0


def test_the_example(cluster, tcp_url, tmp_path):
    example = ROOT / "examples/ray_shards.py"
    result = run(sys.executable, example, tmp_path, env={**cluster.env, "PREFIX_LEDGER_URL": tcp_url})
    assert result.returncode == 0, result.stderr
    assert "w0, life 2: continued from 32 tokens" in result.stdout
