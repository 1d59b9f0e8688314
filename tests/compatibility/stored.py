"""A small database, store, export, trainer's folder, gateway and unfinished `generate`, as a release left them.

Each folder here is kept for ever. When a format changes, add one: python -m tests.compatibility.stored NEW_FOLDER
"""

import gzip
import itertools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psycopg

from prefix_ledger import Ledger, OutputDir, newest_save, open_job
from prefix_ledger.audit.admin.export import export
from prefix_ledger.audit.history.source import LedgerHistory
from prefix_ledger.gc import collect
from prefix_ledger.jobs.generate.lifecycle import generate
from prefix_ledger.jobs.generate.settings import Job
from prefix_ledger.jobs.generate.shards.worker import engine_for
from prefix_ledger.postgres import schema
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.embedded.server import Server
from tests.support.engines.stand_in_api import StandInApi, chat_body
from tests.support.engines.stand_in_vllm import CHAT, StandInVllm
from tests.support.jobs.generate_jobs import ThreadPool, write_prompts
from tests.support.services.gateway import Gateway

RUN, REDO_RUN, STORE = "stored", "with-redo", "file:///prefixes"
PROMPT, SAMPLING = [11, 12, 13], {"temperature": 0.7, "stop_token_ids": [2]}
FINGERPRINT = {"reward": "toy"}
ASKED = [
    (chat_body("sampled", model="tiny", max_tokens=9), {"Authorization": "Bearer own"}),
    (chat_body("several", model="tiny", max_tokens=9, n=2), {}),
    (chat_body("whole only", model="tiny", max_tokens=9, presence_penalty=1), {}),
    (chat_body("keyed", model="tiny", max_tokens=9), {"Idempotency-Key": "k"}),
]
UNFINISHED = chat_body("cut", model="tiny", max_tokens=30, temperature=0, return_token_ids=True)


@contextmanager
def store_in(folder):
    """The ledger records the store's URL for good, so that URL is made to mean this folder."""
    with patch("prefix_ledger.stores.directory.file_path", lambda url: str(folder)):
        yield


def ask(rollout, name, prompt, weight_version):
    return rollout.call(name, prompt, SAMPLING, max_tokens=16, weight_version=weight_version)


def _live(ledger):
    """Leaves a complete rollout of two turns, a prefix, a shard's state, a revived key and a deleted one."""
    run = ledger.start_or_restore(RUN, ["w0"], STORE, meta={"model": "toy"})
    run.admit({"done": {"answer": 4}, "cut 问题": None, "dropped": None}, "w0")
    shard = ledger.join(RUN, "w0")
    done, cut, dropped = shard.rollouts()
    for name, prompt, ids in (("t0", PROMPT, [21, 2]), ("t1", [*PROMPT, 21, 2, 14], [22, 2])):
        call = ask(done, name, prompt, 1)
        call.append(ids, [-0.5, -0.25], arrays={"experts": np.int16([[1, 2], [3, 4]])})
        call.seal("stop", stop_reason=2, reasoning_tokens=1)
    done.complete({"reward": 0.5})
    ask(dropped, "t0", PROMPT, 1).seal("content_filter")
    run.retire("dropped", "dropped")
    call = ask(cut, "t0", PROMPT, 1)
    call.append([31], [-1.0])
    call.append([32], [-2.0], weight_version=2)
    checkpoint = run.prepare(2, label="step-2", meta={"path": "weights/2"})
    shard.contribute(checkpoint, state=b"tool state")
    checkpoint.commit()
    call.seal("unknown")
    ledger.start_or_restore(RUN, ["w0"])
    ledger.apply([{"op": "finish", "run": RUN, "launch": 1}])


def _go_forward(url):
    """Leaves a redo log that has come forward once, a stored result, and the cuts of flushes, live and deleted."""
    for _ in range(2):
        with open_job(
            REDO_RUN, url=url, store=STORE, flush_seconds=3600, collect=False, fingerprint=FINGERPRINT
        ) as job:
            trained, running = job.rollouts(["0.0", "0.1", "0.2", "0.3"]), job.rollouts(["1.0", "1.1"])
            calls = [ask(rollout, "t0", PROMPT, 0) for rollout in trained + running]
            for token in (41, 42) * (not job.went_forward):
                for call in calls:
                    call.append([token], [-1.0])
                job.flush()
            for rollout, call in zip(trained, calls, strict=False):
                if not call.done:
                    call.seal("stop")
                rollout.once("reward", lambda: 0.5)
            job.retire(trained)


def train(url, folder, rates, made):
    """Takes a step at each rate, saves after the first, and stops in a call. `made` gets what was not stored."""
    saved = newest_save(folder.glob("saved"))
    weights = np.load(saved.folder / "weights.npy") if saved.folder else np.ones(4)

    def make(what, value):
        made.append(what)
        return value

    def agent(episode):
        if not (call := episode.call(PROMPT, max_tokens=4)).done:
            call.append(make("tokens", [int(episode.name), 2]), [-1.0, -1.0])
            call.seal("stop")
        return episode.tool(make, "tool", sum(call.ids))

    with OutputDir(folder, saved, url=url, store=STORE) as out:
        job = out.open_job(weights=lambda: weights, fingerprint=FINGERPRINT, keep_for="1h", collect=False)
        for rate in rates[job.weight_version :]:
            names = job.draw(2)
            weights += rate * sum(job.play(name, agent) for name in names)
            job.retire(names)
            if job.weight_version == 1:
                with job.save(folder / "saved"):
                    np.save(folder / "saved" / "weights.npy", weights)
        [episode] = job.episodes(job.draw())
        if not (call := episode.call(PROMPT, max_tokens=4)).tokens:
            call.append(make("tokens", [51]), [-1.0])
        return weights.tolist(), call.ids


def _stop_training(url, target):
    """Leaves a trainer's save, sketches of its weights, and a redo that ended because the last rate had changed."""
    with tempfile.TemporaryDirectory() as scratch:
        for rates in ([1, 1, 1], [1, 1, 3, 1]):
            train(url, Path(scratch, "trainer"), rates, [])
        shutil.copytree(Path(scratch, "trainer"), target / "trainer")


def gateway_on(url, folder, run, server):
    env = {"PREFIX_LEDGER_STORE_MAP": json.dumps({"/prefixes": str(folder / "store")})}
    return Gateway(url, folder, "--endpoint", server.url, "--store", STORE, run=run, env=env, starts=False)


def _kill_gateways(url, target):
    """Leaves the answers to `ASKED` from two kinds of server, and `UNFINISHED` at 20 tokens."""
    answers = {}
    with StandInVllm() as engine, StandInApi() as api:
        for run, server in {"vllm": engine, "hosted": api}.items():
            with gateway_on(url, target, run, server) as gateway:
                gateway.launch("--keep-for=36500d")
                answers[run] = [gateway.ask(CHAT, body, **headers) for body, headers in ASKED]
                if server is engine:
                    engine.hold_at = 20
                    next(stream := gateway.events(CHAT, UNFINISHED))
                    gateway.wait_for_durable(20, run)
                gateway.kill()
            gateway.log.unlink()
        stream.close()
    (target / "answers.json").write_text(json.dumps(answers))


def generate_job(folder, **settings):
    job = Job(folder / "prompts.jsonl", folder / "out.jsonl", "synthetic", run="generating", store=STORE, concurrency=2)
    return replace(job, samples=2, max_tokens=20, top_p=0.9, **settings)


def _stop_generating(url, target):
    """Leaves a `generate` in mid-call, and what it would have written."""

    def slow_engine(orders, on_wait):
        engine, steps = engine_for(orders, on_wait), itertools.count()
        step = engine.step

        def slow_step():
            if next(steps) == 50:
                os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.05)
            return step()

        engine.step = slow_step
        return engine

    write_prompts(target / "prompts.jsonl", 6)
    generate(generate_job(target, checkpoint_every=0.5), url, pool=ThreadPool(url, make_engine=slow_engine))
    with tempfile.TemporaryDirectory() as folder, store_in(folder), _database_in(Path(folder, "database")) as other:
        generate(generate_job(target, out=target / "unbroken.jsonl"), other.url(), pool=ThreadPool(other.url()))


@contextmanager
def _database_in(folder):
    server = Server(folder)
    server.start()
    try:
        schema.migrate(server.url())
        yield server
    finally:
        server.stop()


def restore_database(folder, url):
    with psycopg.connect(url) as sql:
        sql.execute(gzip.decompress((folder / "database.sql.gz").read_bytes()))
    schema.migrate(url)


def _make(target):
    machine = socket.gethostname()
    with (
        tempfile.TemporaryDirectory() as folder,
        store_in(target / "store"),
        patch("socket.gethostname", lambda: "host"),
        _database_in(Path(folder)) as server,
    ):
        with Ledger.connect(url := server.url()) as ledger, Database(url) as database:
            _live(ledger)
            _go_forward(url)
            collect(url)
            export(LedgerHistory(database, RUN), target / "export.jsonl")
            export(LedgerHistory(database, REDO_RUN), target / "redo-export.jsonl")
        _stop_training(url, target)
        _kill_gateways(url, target)
        _stop_generating(url, target)
        command = [server.programs() / "pg_dump", "--no-owner", "--no-privileges", "--inserts", url]
        dump = subprocess.run(command, capture_output=True, check=True).stdout
    for_any_client = re.sub(rb"(?m)^(\\(un)?restrict|-- Dumped) .*\n", b"", dump).replace(
        f"'{machine}'".encode(), b"'host'"
    )
    (target / "database.sql.gz").write_bytes(gzip.compress(for_any_client, mtime=0))


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    _make(Path(sys.argv[1]).absolute())
