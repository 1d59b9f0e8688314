"""Recognisable tokens, prompts and secrets go through every failure within reach, and must show up nowhere."""

import json
import logging
import re
import socket
import subprocess
import threading
import traceback
from array import array
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import numpy as np
import psycopg
import pytest

from prefix_ledger import Ledger, LedgerError, Retry
from prefix_ledger.engines import Request, open_engine
from prefix_ledger.gc import Collector
from prefix_ledger.jobs.drill import compare
from prefix_ledger.stores.pack import encode_pack
from prefix_ledger.stores.payload import Payload, Span, encode_payload
from prefix_ledger.stores.s3 import store as s3
from tests.support.commands import Commands
from tests.support.job import Job, ask, generate
from tests.support.operations import operate, select, send
from tests.support.processes import run_cli

PROMPT_IDS = [3141592601, 3141592602, 3141592603]
IDS = [3141592604, 3141592605]
PROMPT, PASSWORD, ENGINE_KEY = "CANARY prompt", "CANARY-password", "CANARY-engine-key"
S3_KEYS = {name: f"CANARY-{name}" for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")}
# The synthetic model's ids are the bytes of the text.
CANARIES = re.compile(r"CANARY|\b3,?141,?592,?60\d\b|\b67, ?65, ?78, ?65, ?82, ?89\b")


class Witness:
    """Keeps all that was shown. Each step must end as expected, so that none passes by failing early."""

    def __init__(self, url):
        self.url, self.seen = url, []

    def raises(self, code, action, *args, **options):
        with pytest.raises(LedgerError) as caught:
            action(*args, **options)
        error = caught.value
        self.seen += [repr(error), str(error.details), *traceback.format_exception(error)]
        assert error.code == code, error

    def command(self, exit_code, *arguments, url=None, run=operate):
        done = run(url or self.url, *arguments)
        self.seen += [done.stdout, done.stderr]
        assert done.returncode == exit_code, done

    def process(self, exit_code, *arguments, url=None):
        self.command(exit_code, *arguments, url=url, run=lambda to, *a: run_cli(*a, env={"PREFIX_LEDGER_URL": to}))


class Parrot(BaseHTTPRequestHandler):
    """A store that refuses everything and an engine that fails to generate, each quoting the whole request."""

    def answer(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.heard.append(quoted := f"{self.headers} {body}")
        status, reply = self.server.status, {"error": {"message": f"<Code>Denied</Code> {quoted}"}}
        if self.path == "/v1/models":
            status, reply = 200, {"data": [{"id": "model", "owned_by": "llamacpp"}]}
        elif self.path.startswith("/props"):
            status, reply = 200, {"total_slots": 1, "default_generation_settings": {"n_ctx": 99}}
        elif self.path.endswith("tokenize") and not CANARIES.search(body.decode()):  # what identifies its tokenizer
            status, reply = 200, {"tokens": [1], "content": ""}
        elif b"response_fields" in body:
            status, reply = 200, {"generation_settings/logit_bias": [{"token": 0, "bias": None}]}
        data = b"data: %b\n\n" % json.dumps(reply).encode() if b'"stream"' in body else json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_PUT = do_POST = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def parrot(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Parrot) as server:
        server.url, server.status, server.heard = f"http://127.0.0.1:{server.server_port}", 403, []
        settings = {"AWS_ENDPOINT_URL_S3": server.url, "AWS_EC2_METADATA_DISABLED": "true", "NO_PROXY": "127.0.0.1"}
        for name, value in {**settings, **S3_KEYS, "PREFIX_LEDGER_ENGINE_API_KEY": ENGINE_KEY}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setitem(s3._RETRIES, "max_retries", 0)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def dead_address():
    """Held, so that nothing else can come to listen there."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def witness(postgres_server, database, url):
    """Its user has the recognisable password, and the server logs each of its statements with their parameters."""
    user = f"user_{database}"
    with psycopg.connect(url, autocommit=True) as admin:
        verifier = admin.pgconn.encrypt_password(PASSWORD.encode(), user.encode()).decode()
        admin.execute(f"CREATE ROLE {user} LOGIN SUPERUSER PASSWORD '{verifier}'")
        admin.execute(f"ALTER ROLE {user} SET log_statement = 'all'")
    return Witness(f"postgresql://{user}:{PASSWORD}@127.0.0.1:{postgres_server.port}/{database}")


def test_no_failure_shows_a_token_a_prompt_or_a_secret(
    witness, parrot, dead_address, postgres_server, sql, tmp_path, caplog, capfd, monkeypatch
):
    caplog.set_level(logging.DEBUG)
    monkeypatch.chdir(tmp_path)
    logged_before = postgres_server.log.stat().st_size
    with Ledger.connect(witness.url, retry=Retry(timeout=0), poll_seconds=3600) as ledger:
        job = Job(ledger, tmp_path / "store", sql)
        wrong_arguments(witness, job)
        mismatches_and_damage(witness, job)
        failing_store(witness, ledger, parrot, dead_address, monkeypatch)
    failing_database(witness, dead_address)
    failing_engine(witness, parrot, dead_address, tmp_path)
    bad_files(witness, tmp_path)
    drills_children(witness, tmp_path, monkeypatch)
    audits(witness, tmp_path)

    places = {
        "errors and output": "\n".join([*witness.seen, *capfd.readouterr()]),
        "log records": caplog.text + repr([record.args for record in caplog.records]),
        "the server's log": postgres_server.log.read_bytes()[logged_before:].decode(errors="replace"),
        "events": repr(select(witness.url, "SELECT * FROM ledger.raw_events")),
    }
    assert all(len(text) > 1000 for text in places.values())
    leaks = {
        place: [line[:300] for line in text.split("\n") if CANARIES.search(line)] for place, text in places.items()
    }
    assert leaks == {place: [] for place in places}
    heard = "".join(parrot.heard)
    assert all(str(each) in heard for each in (PROMPT, PROMPT_IDS[0], ENGINE_KEY, S3_KEYS["AWS_SESSION_TOKEN"]))


def wrong_arguments(witness, job):
    shard, rollout = job.start()
    for prompt in (PROMPT, [PROMPT], [PROMPT_IDS], [*PROMPT_IDS, -1], np.array([PROMPT_IDS]), [float(IDS[0])]):
        witness.raises("usage", ask, rollout, prompt=prompt)
    for options in ({"sampling": PROMPT}, {"sampling": {"stop": PROMPT.encode()}}, {"max_tokens": IDS}, {"name": IDS}):
        witness.raises("usage", ask, rollout, **options)
    call = generate(ask(rollout, prompt=PROMPT_IDS), *IDS)
    witness.raises("usage", call.append, IDS, [0.0])
    witness.raises("usage", call.append, IDS, [PROMPT] * 2)
    witness.raises("usage", call.append, IDS, [0.0] * 2, arrays={"a": [IDS, IDS[:1]]})
    witness.raises("over_budget", generate, call, *IDS * 9)
    witness.raises("invalid", call.seal, PROMPT)
    witness.raises("invalid", call.seal, "stop", stop_reason=IDS)
    witness.raises("invalid", call.seal, "stop", meta={"text": PROMPT * 9999})
    witness.raises("calls_unsealed", rollout.complete)
    witness.seen += map(repr, (job.ledger, job.run, shard, rollout, call, call.seal("stop")))
    shard.close()


def mismatches_and_damage(witness, job):
    sampling = {"stop_token_ids": PROMPT_IDS[:1], "logit_bias": {str(IDS[0]): 1}, "suffix": PROMPT}
    shard, *rollouts = job.start("cut", "sealed")
    zombie = generate(ask(rollouts[0], prompt=PROMPT_IDS, sampling=sampling), *IDS)
    shard.flush()
    generate(ask(rollouts[1], prompt=PROMPT_IDS), *IDS).seal("stop")
    rollouts[1].complete()
    job.save(shard)
    job.launch()
    [rollout] = job.join().rollouts()
    witness.raises("stale_launch", zombie.seal, "stop")
    witness.raises("token_count_mismatch", ask, rollout, prompt=IDS, sampling=sampling)
    witness.raises("admission_mismatch", ask, rollout, prompt=PROMPT_IDS[::-1], sampling=sampling)
    witness.raises(
        "admission_mismatch", ask, rollout, prompt=PROMPT_IDS, sampling={"stop": [PROMPT], "eos_token_id": IDS[0]}
    )
    others = Payload(0, array("I", IDS[::-1]), array("d", [0, 0]), [Span(0, 2, 0)], {})
    for damaged in (encode_pack([encode_payload(others)]), encode_pack([PROMPT.encode() * 4]), PROMPT.encode() * 4):
        for pack in (*job.packs("chunk"), *job.packs("terminal")):
            pack.write_bytes(damaged)
        with Ledger.connect(witness.url) as uncached:
            [rollout] = uncached.join("job", "w0").rollouts()
            witness.raises("payload_corrupt", ask, rollout, prompt=PROMPT_IDS, sampling=sampling)
            witness.raises("payload_corrupt", uncached.attach("job").read, ["sealed"])
        witness.command(1, "verify", "job", "--store")
    [rollout] = job.join().rollouts()
    assert ask(rollout, prompt=PROMPT_IDS, sampling=sampling, on_mismatch="restart").tokens == 0


def failing_store(witness, ledger, parrot, dead_address, monkeypatch):
    for store in (f"s3://key:{quote(PASSWORD)}@bucket/x", f"s3://bucket/x?secret_key={PASSWORD}"):
        witness.raises("usage", ledger.start_or_restore, "refused", ["w0"], store)
        witness.seen.append(str(ledger.apply([Commands("refused").start(store=store)])))
    c = Commands("remote")
    send(witness.url, c.start(store="s3://bucket/x"), c.admit("r"), c.begin("r"), c.cut("r", "k"), c.retire("r"))
    for endpoint in (parrot.url, f"http://{dead_address}"):
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", endpoint)
        witness.raises("store_unreachable", ledger.start_or_restore, "new", ["w0"], "s3://bucket/x")
        witness.raises("store_unreachable", ledger.join, "remote", "s0")
        witness.command(3, "doctor")
        with Collector(witness.url) as collector:
            reports = collector.collect()
        assert any(report.problems for report in reports)
        witness.seen.append(repr(reports))
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://key:{PASSWORD}@{dead_address}")
    witness.raises("usage", ledger.join, "remote", "s0")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", parrot.url)
    witness.process(3, "gc", "--json")


def failing_database(witness, dead_address):
    url, (host, port) = witness.url, dead_address.split(":")
    unreachable = [
        url.replace(PASSWORD, f"{PASSWORD}-wrong"),
        f"{url}_absent",
        f"host={host} port={port} password={PASSWORD}",
    ]
    malformed = [url.replace(PASSWORD, f"{PASSWORD}{mark}{PASSWORD}") for mark in ("@", "/", "%z")]
    for wrong in (*unreachable, *malformed, url.replace("postgresql", "mysql"), f"{url}?unknown={PASSWORD}"):
        code, exit_code = ("database_unreachable", 3) if wrong in unreachable else ("usage", 2)
        witness.raises(code, Ledger.connect, wrong)
        for command in (["doctor"], ["migrate"], ["verify", "job"], ["sql", "SELECT 1"]):
            witness.command(exit_code, *command, url=wrong)
    for command in ([], ["runs"], ["status"], ["pin", "job"], ["hold", "job"], ["apply"]):
        witness.command(2, *command, url)
    for misplaced in (["runs", f"--uri={url}"], ["gc", f"--interval={url}"], ["runs", unreachable[-1]]):
        witness.command(2, *misplaced)


def failing_engine(witness, parrot, dead_address, folder):
    def generate_one(engine):
        engine.add(Request("r", PROMPT_IDS, IDS, 5))
        while True:
            engine.step()

    witness.raises("engine_unreachable", open_engine, "model", f"http://{dead_address}", retries=0)
    witness.raises("usage", open_engine, "model", f"http://user:{ENGINE_KEY}@{dead_address}")
    witness.raises("usage", open_engine, "model", f"http://{dead_address}/?key={ENGINE_KEY}")
    for parrot.status, code in [(401, "usage"), (500, "engine_unreachable"), (200, "engine_unreachable")]:
        with open_engine("model", parrot.url, retries=0) as engine:
            witness.raises(code, generate_one, engine)
    (folder / "one.txt").write_text(PROMPT)
    for parrot.status, exit_code in [(400, 2), (200, 1)]:
        witness.command(exit_code, "generate", "one.txt", "-o", "out", "--model", "model", "--endpoint", parrot.url)


def bad_files(witness, folder):
    prompts = [
        f'{{"prompt": "{PROMPT}',
        f'{{"prompt": "{PROMPT}\udcff"}}',
        f'{{"prompt": "{PROMPT}\\ud800"}}',
        json.dumps({PROMPT: PROMPT}),
        json.dumps({"prompt": PROMPT_IDS}),
        json.dumps({"messages": [{"content": PROMPT}]}),
        json.dumps({"prompt": PROMPT * 100_000}),
        json.dumps([{"id": PROMPT, "prompt": PROMPT}] * 2, indent=1),
    ]
    for text in prompts:
        (folder / "bad.jsonl").write_text(text, errors="surrogateescape")
        witness.command(2, "generate", "bad.jsonl", "-o", "out", "--model", "synthetic")
        witness.command(2, "verify", "--file", "bad.jsonl")
    c = Commands("job")
    commands = [c.cut("r", "k", bytes=IDS), c.begin("r", prompt=PROMPT), c.admit("r", meta=PROMPT), {"op": PROMPT}, IDS]
    (folder / "commands").write_text("\n".join([*map(json.dumps, commands), *prompts]), errors="surrogateescape")
    witness.process(2, "apply", "commands")


def drills_children(witness, folder, monkeypatch):
    """The real drill, until it is about to kill. By then it has run `generate` and started the collector."""

    class Enough(Exception):
        pass

    class Noted(subprocess.Popen):
        def __init__(self, arguments, **options):
            started.append(" ".join(arguments))
            super().__init__(arguments, **options)

    def stop(victim, *_):
        witness.seen += [log.read_text() for log in folder.glob("prefix-ledger-drill-*/*.log")]
        raise Enough

    started = []
    with monkeypatch.context() as patch, suppress(Enough):
        patch.setattr(subprocess, "Popen", Noted)
        patch.setattr(compare.tempfile, "tempdir", str(folder))
        patch.setattr(compare.Victim, "kill_in_turn", stop)
        compare.drill(
            compare.DrillOptions(prompts=folder / "one.txt", store=str(folder / "store")), witness.url, witness.url
        )
    assert any(" generate " in each for each in started) and any(" gc " in each for each in started)
    witness.seen += started


def audits(witness, folder):
    for run in select(witness.url, "SELECT run FROM ledger.runs"):
        for command, file in (("export", f"{run['run']}.jsonl"), ("report", f"{run['run']}.html")):
            witness.command(0, command, run["run"], "-o", file)
            witness.seen.append((folder / file).read_text())
    for command in (["status", "job"], ["events", "job"], ["replay", "job", "--rollout", "cut"], ["why", "job", "cut"]):
        witness.command(0, *command)
    witness.command(2, "rollouts", "job", "-o", "one.txt")
    witness.command(2, "export", "job", "-o", "one.txt")
    witness.command(2, "report", "job", "-o", "one.txt")
    witness.command(1, "archive", "job", "-o", "archive.jsonl")
    witness.command(1, "import", "job.jsonl")
