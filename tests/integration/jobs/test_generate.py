"""`generate` with its shards as threads: crashes at named points, and all that can happen to OUT and the settings."""

from dataclasses import replace

import pytest

import prefix_ledger
from prefix_ledger import Checkpoint, LedgerError, Run, errors
from prefix_ledger.gc import collect
from prefix_ledger.jobs.generate import pipeline
from prefix_ledger.jobs.generate.lifecycle import generate
from prefix_ledger.jobs.generate.out_file import OutFile
from prefix_ledger.jobs.generate.settings import Job
from prefix_ledger.jobs.generate.shards import supervisor
from prefix_ledger.jobs.generate.shards.worker import engine_for
from tests.support.jobs.generate_jobs import CANARY, ThreadPool, expected_results, read_results, write_prompts

COUNT, TOKENS = 12, 24
EXPECTED = expected_results(COUNT, max_tokens=TOKENS)


class Crash(BaseException):
    pass


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Four rollouts live at once, so that there are several rounds of checkpoint, write and retire."""
    monkeypatch.setattr(pipeline, "_LEAST_WINDOW", 4)
    monkeypatch.setattr(pipeline, "_WINDOW_PER_SLOT", 0)
    prompts = write_prompts(tmp_path / "prompts.jsonl", COUNT)
    return Job(prompts, tmp_path / "résultats" / "out 1.jsonl", "synthetic", store=str(tmp_path), max_tokens=TOKENS)


@pytest.fixture
def run(url):
    return lambda job, **options: generate(job, url, pool=ThreadPool(url, **options))


@pytest.fixture
def crash(run, monkeypatch):
    def at(job, owner, name, *, nth=1, after=False):
        real, calls = getattr(owner, name), []

        def crashing(*args, **options):
            calls.append(None)
            result = real(*args, **options) if after or len(calls) < nth else None
            if len(calls) == nth:
                raise Crash
            return result

        with monkeypatch.context() as patch, pytest.raises(Crash):
            patch.setattr(owner, name, crashing)
            run(job)

    return at


def events(sql):
    return sql.execute("SELECT count(*) FROM ledger.events").fetchone()[0]


def test_a_job_gives_each_result_once_and_in_order_and_leaves_nothing(job, run, sql, url, tmp_path):
    job = replace(job, shards=2, samples=2, seed=5)
    outcome = run(job)
    expected = expected_results(COUNT, samples=2, max_tokens=TOKENS, seed=5)
    assert read_results(job.out) == expected
    tokens = sum(len(result["token_ids"]) for result in expected)
    assert (outcome.state, outcome.results, outcome.tokens, outcome.tokens_generated) == (
        "finished",
        24,
        tokens,
        tokens,
    )

    log = sql.execute("SELECT type, data::text FROM ledger.events ORDER BY position").fetchall()
    assert not any(CANARY in data or type == "refused" for type, data in log)
    live = [0]
    for type, _ in log:
        live.append(live[-1] + (type == "admit") - (type == "retire"))
    assert max(live) == 4

    before = events(sql), job.out.stat().st_mtime_ns
    assert run(replace(job, shards=1)).state == "already_finished"
    assert (events(sql), job.out.stat().st_mtime_ns) == before
    assert sql.execute("SELECT DISTINCT state FROM ledger.protection").fetchall() == [("deleted",)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "when"),
    [
        (Checkpoint, "commit", {}),
        (OutFile, "extend", {"nth": 2}),
        (Run, "retire", {"nth": 2}),
        (Run, "retire", {"nth": 2, "after": True}),
        (OutFile, "conclude", {}),
        (prefix_ledger.Job, "finish", {}),
        (Run, "release_checkpoints", {}),
    ],
)
def test_a_crash_at_any_step_changes_nothing(job, run, crash, sql, url, owner, name, when):
    crash(job, owner, name, **when)
    collect(url)
    run(replace(job, shards=2, checkpoint_every=60))
    assert read_results(job.out) == EXPECTED
    assert sql.execute("SELECT finished FROM ledger.runs").fetchall() == [(True,)]
    assert sql.execute("SELECT count(*) FROM ledger.protection WHERE state = 'protected'").fetchone() == (0,)


@pytest.mark.parametrize(
    "tear",
    [
        lambda data: data[:-9],
        lambda data: data[:-30] + bytes(20) + data[-10:],
        lambda data: data + b'{"id": "' + b"x" * 10**5,
    ],
    ids=["torn", "a hole", "a long stump"],
)
def test_what_a_crash_left_of_a_line_is_written_over(job, run, crash, tear):
    crash(job, Run, "retire", nth=2)
    job.out.write_bytes(tear(job.out.read_bytes()))
    run(job)
    assert read_results(job.out) == EXPECTED


def test_what_was_written_after_the_last_checkpoint_is_retired_again_in_the_same_batches(
    job, run, crash, monkeypatch, caplog
):
    crash(job, Run, "retire", after=True)
    monkeypatch.setattr(pipeline, "_READ_AT_ONCE", 1)
    run(job)
    assert (read_results(job.out), "ends its redo" in caplog.text) == (EXPECTED, False)


def test_changes_are_refused_by_name_before_anything_is_fenced_or_written(job, run, crash, sql, tmp_path):
    crash(job, Run, "retire", nth=2)
    before, written = events(sql), job.out.read_bytes()
    edited = tmp_path / "edited.jsonl"
    edited.write_text(job.prompts.read_text().replace("3", "33"))
    for change, message in [
        ({"seed": 1, "temperature": 0.5}, "--temperature was 1.0 and is 0.5; --seed was 0 and is 1"),
        ({"top_p": 0.5, "stop": ("x",)}, "--top-p was 1.0 and is 0.5; --stop has changed"),
        ({"max_tokens": 25}, "--max-tokens was 24 and is 25"),
        ({"prompts": edited}, "the prompts have changed"),
        ({"prompts": write_prompts(tmp_path / "fewer.jsonl", 11)}, "there were 12, and are 11"),
        ({"store": str(tmp_path / "other")}, "its store cannot change"),
    ]:
        with pytest.raises(errors.UsageError, match=message):
            run(replace(job, **change))
        assert job.out.read_bytes() == written
    for content, message in [(None, "missing"), (written[:50], "cut short"), (written.replace(b"q0", b"Q0"), "edited")]:
        job.out.unlink() if content is None else job.out.write_bytes(content)
        with pytest.raises(errors.UsageError, match=message):
            run(job)
        assert (job.out.read_bytes() if job.out.exists() else None) == content
    assert events(sql) == before

    job.out.write_bytes(with_a_note := written + b'{"id": "my own line"}\n')
    with pytest.raises(errors.UsageError, match="that the job did not write"):
        run(job)
    assert job.out.read_bytes() == with_a_note
    job.out.write_bytes(written)
    run(job)
    assert read_results(job.out) == EXPECTED


def test_a_finished_jobs_path_is_free_once_its_file_is_gone(job, run):
    job = replace(job, prompts=write_prompts(job.prompts, 2))
    first = run(job)
    with job.out.open("a") as file:
        file.write('{"id": "mine"}\n')
    with pytest.raises(errors.UsageError, match="did not write"):
        run(job)
    job.out.unlink()
    with pytest.raises(errors.UsageError, match="missing"):
        run(replace(job, run=first.run))
    assert run(replace(job, temperature=0)).run == f"{first.run}-2"
    assert run(replace(job, temperature=0)).state == "already_finished"
    assert read_results(job.out) == expected_results(2, max_tokens=TOKENS, temperature=0)


def test_a_job_that_cannot_start_leaves_no_trace(job, run, sql, tmp_path):
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "one.json").write_text('{"id": "mine, and with no end of line"}')
    (tmp_path / "chat.jsonl").write_text('{"prompt": "a"}\n{"messages": [{"role": "user"}]}\n')
    for change, message in [
        ({"out": tmp_path / "notes"}, "notes exists"),
        ({"out": tmp_path / "one.json"}, "one.json exists"),
        ({"out": job.prompts}, "prompts.jsonl exists"),
        ({"out": tmp_path}, "not a regular file"),
        ({"out": tmp_path / "notes" / "out"}, "Not a directory"),
        ({"prompts": tmp_path / "chat.jsonl"}, "line 2: Message 1 needs"),
        ({"temperature": float("nan")}, "--temperature"),
        ({"checkpoint_every": 0}, "--checkpoint-every"),
        ({"shards": 0}, "--shards"),
        ({"run": "a/b"}, "--run"),
    ]:
        with pytest.raises(errors.UsageError, match=message):
            run(replace(job, **change))
    assert (events(sql), (tmp_path / "notes").read_text(), job.out.exists()) == (0, "mine", False)


def test_removing_out_under_a_running_job_is_noticed(job, run, monkeypatch):
    retire = Run.retire
    monkeypatch.setattr(Run, "retire", lambda *args: (retire(*args), job.out.unlink()))
    with pytest.raises(errors.UsageError, match="while the job ran"):
        run(job)


def test_a_shard_that_keeps_crashing_is_given_up_without_its_message(job, run, monkeypatch):
    monkeypatch.setattr(supervisor, "_FIRST_PAUSE_SECONDS", 0)
    lives = []

    def broken(orders, on_wait):
        lives.append(orders)
        raise RuntimeError(CANARY)

    with pytest.raises(LedgerError, match=r"shard-0 raised RuntimeError at .*after 5 restarts") as raised:
        run(job, make_engine=broken)
    assert (len(lives), CANARY in str(raised.value)) == (6, False)


def test_an_engine_that_gives_up_costs_no_token_even_at_the_end_of_a_budget(job, run):
    """The first call's last token ends it and uses up its budget, and the failure comes before its seal."""
    result = next(each for each in expected_results(COUNT) if each["finish_reason"] == "stop")
    count, budget = int(result["id"][1:]) + 1, len(result["token_ids"])
    job = replace(job, prompts=write_prompts(job.prompts, count), max_tokens=budget, checkpoint_every=600)
    generated = []

    def failing(orders, on_wait):
        engine = engine_for(orders, on_wait)
        step = engine.step

        def step_until_the_end():
            if generated and generated[-1].finish_reason == "stop":
                raise errors.Unreachable("the server is away")
            outputs = sorted(step(), key=lambda output: output.finish_reason == "stop")
            generated.extend(outputs)
            return [replace(each, finish_reason=None) if each.finish_reason == "stop" else each for each in outputs]

        engine.step = step_until_the_end
        return engine

    with pytest.raises(errors.Unreachable, match="away"):
        run(job, make_engine=failing)
    outcome = run(job)
    assert read_results(job.out) == expected_results(count, max_tokens=budget)
    assert read_results(job.out)[-1]["finish_reason"] == "stop"
    assert len(generated) + outcome.tokens_generated == outcome.tokens
