"""`generate` as its input changes and goes wrong: settings, failed rows, the forms of OUT, growth and a lost ledger."""

import json
import os
import signal
from dataclasses import replace
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefix_ledger import Run, Shard, errors
from prefix_ledger.engines.synthetic import SyntheticEngine, SyntheticTokenizer
from prefix_ledger.jobs.generate.lifecycle import generate
from prefix_ledger.jobs.generate.plan import Order
from prefix_ledger.jobs.generate.progress import Speedometer
from prefix_ledger.jobs.generate.settings import Job
from prefix_ledger.jobs.generate.shards import worker
from tests.support.jobs.generate_jobs import ThreadPool, expected_results, read_lines, read_results, write_prompts
from tests.support.processes import wait_until


@pytest.fixture
def job(tmp_path):
    prompts = write_prompts(tmp_path / "p.jsonl", 3)
    return Job(prompts, tmp_path / "out.jsonl", "synthetic", store=str(tmp_path / "store"), max_tokens=8)


@pytest.fixture
def run(url):
    return lambda job, **options: generate(job, url, pool=ThreadPool(url), **options)


def write_rows(job, *rows):
    job.prompts.write_text("".join(json.dumps(row) + "\n" for row in rows))


def stop_in_mid_call(job, run):
    def stop(status):
        if status.tokens_per_second is not None:
            os.kill(os.getpid(), signal.SIGTERM)

    stopped = run(replace(job, model="synthetic:0.3"), progress=stop)
    assert stopped.state == "stopped"
    return stopped


def in_order(results):
    return sorted(results, key=lambda result: (result["id"], result["sample"]))


def test_a_rows_own_settings_win_and_a_stop_string_ends_the_text(job, run, sql):
    first = expected_results(1, max_tokens=8)[0]
    stop = "".join(f" {word}" for word in first["text"].split()[2:4])[1:]
    write_rows(
        job,
        {"prompt": "Zanzibar 0", "top_p": 1, "stop": stop},
        {"prompt": "Zanzibar 1", "top_p": 1, "max_tokens": 2, "temperature": 0},
        {"prompt": "Zanzibar 2"},
    )
    run(replace(job, top_p=0.5, stop=("Zanzibar",)))
    stopped, short, shaped = read_results(job.out)
    assert (stopped["text"], stopped["finish_reason"]) == (first["text"].partition(stop)[0], "stop")
    assert stopped["token_ids"] == first["token_ids"][: len(stopped["token_ids"])] != first["token_ids"]
    assert short["token_ids"] == expected_results(2, max_tokens=2, temperature=0)[1]["token_ids"]
    assert shaped["token_ids"] != expected_results(3, max_tokens=8)[2]["token_ids"]
    assert not any(
        "Zanzibar" in data or stop in data for (data,) in sql.execute("SELECT data::text FROM ledger.events")
    )


def test_settings_continue_across_a_stop_with_no_token_generated_twice(job, run, tmp_path):
    job = replace(job, top_k=5, min_p=0.1, repetition_penalty=1.2, stop=("zzz",), max_tokens=16)
    stopped = stop_in_mid_call(job, run)
    notes = []
    rest = run(job, note=notes.append)
    assert 0 < stopped.tokens_generated == rest.tokens_reused == rest.tokens - rest.tokens_generated
    assert f"reusing {rest.tokens_reused} tokens" in notes[-1]
    run(replace(job, out=tmp_path / "unbroken.jsonl"))
    assert job.out.read_bytes() == (tmp_path / "unbroken.jsonl").read_bytes()


@pytest.fixture
def poison(monkeypatch):
    """A prompt that begins with ! gets NaN for its third token."""
    generate_all = SyntheticEngine._generate

    def generate_some(engine):
        for row in list(engine._running.values()):
            if row.context[0] == ord("!") and row.position == 2:
                with pytest.raises(errors.EngineFault) as fault:
                    row.advance(1, float("nan"))
                fault.value.details["request"] = row.key
                engine._fail(row, fault.value)
        return generate_all(engine)

    monkeypatch.setattr(SyntheticEngine, "_generate", generate_some)


def test_a_row_that_fails_or_is_too_long_gets_a_line_and_stops_no_other(job, run, poison, monkeypatch, cli):
    monkeypatch.setattr(SyntheticTokenizer, "context_length", 50)
    write_rows(job, "a", {"id": "bad", "prompt": "!"}, "x" * 60, "y" * 70, "b")
    with pytest.raises(
        errors.UsageError, match=r"2 of 5 prompts .*line 3, line 4; the longest has 70.*--skip-too-long"
    ):
        run(job)
    notes = []
    outcome = run(replace(job, skip_too_long=True), note=notes.append)
    lines = read_lines(job.out)
    assert [line["finish_reason"] for line in lines] == ["length", "error", "skipped", "skipped", "length"]
    assert (lines[1]["id"], "NaN" in lines[1]["error"], "60 tokens" in lines[2]["error"]) == ("bad", True, True)
    assert (outcome.failed, outcome.skipped, "line 2 failed" in notes[-1]) == (1, 2, True)
    done = cli("generate", job.prompts, "-o", job.out, "--model=synthetic", "--max-tokens=8")
    assert (done.returncode, "1 of them failed" in done.stdout) == (4, True), done.stderr


def test_when_every_row_fails_the_job_stops(job, run, poison, monkeypatch):
    monkeypatch.setattr(worker, "MOST_FAILURES_IN_A_ROW", 3)
    write_rows(job, *"!" * 8)
    with pytest.raises(errors.EngineFault, match="NaN"):
        run(job)


def test_the_engine_goes_on_while_a_seal_waits(job, run, monkeypatch):
    seal, start, started = Shard.seal, SyntheticEngine._start, []
    monkeypatch.setattr(SyntheticEngine, "_start", lambda engine, row: started.append(start(engine, row)))
    monkeypatch.setattr(Shard, "seal", lambda *asked: wait_until(lambda: len(started) > 1, 30) and seal(*asked))
    assert (run(replace(job, concurrency=1)).shard_restarts, len(read_lines(job.out))) == (0, 3)


def test_the_forms_of_out(job, run):
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    write_rows(job, {"custom_id": "a", "body": chat, "text": "mine", "score": float("nan")})
    run(replace(job, keep_columns=True, text_only=True))
    [line] = read_results(job.out)
    text = line.pop("text")
    carried = {"body": chat, "input_text": "mine", "score": None}
    assert line == {"id": "a", "sample": 0, "tokens": 8, "finish_reason": "length", **carried}
    job.out.unlink()
    run(replace(job, output_format="openai"))
    [line] = read_lines(job.out)
    assert (line["custom_id"], line["error"], line["response"]["status_code"]) == ("a", None, 200)
    body = line["response"]["body"]
    assert body["choices"] == [
        {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "length"}
    ]
    assert body["usage"] == {"prompt_tokens": 19, "completion_tokens": 8, "total_tokens": 27}


@pytest.mark.peers
@pytest.mark.parametrize("form", ["plain", "openai"])
def test_out_loads_as_a_data_set_even_with_a_late_error(job, run, poison, tmp_path, monkeypatch, form):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    import datasets

    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    write_rows(job, *({"prompt": text, "topic": "t"} for text in "abcdefgh!"))
    run(replace(job, keep_columns=True, output_format=form))
    small_blocks = {"chunksize": 2048} if form == "plain" else {}
    loaded = datasets.load_dataset("json", data_files=str(job.out), cache_dir=str(tmp_path / "cache"), **small_blocks)
    assert [bool(error) for error in loaded["train"]["error"]] == [False] * 8 + [True]


def test_a_job_grows_in_mid_call_and_after_its_finish(job, run):
    generated = stop_in_mid_call(job, run).tokens_generated
    for prompts, samples in [(4, 1), (4, 2), (5, 3)]:
        before = job.out.read_bytes()
        write_prompts(job.prompts, prompts)
        outcome = run(replace(job, samples=samples))
        generated += outcome.tokens_generated
        assert job.out.read_bytes().startswith(before)
        assert in_order(read_results(job.out)) == expected_results(prompts, samples, max_tokens=8)
        assert generated == outcome.tokens
    with pytest.raises(errors.UsageError, match="--samples was 3 and is 2"):
        run(replace(job, samples=2))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2)), max_size=4), st.integers(0, 100))
def test_any_beginning_of_any_order_is_read_back_and_completed(growths, kept):
    order, prompts, samples = Order().grown(1, 1), 1, 1
    for more_prompts, more_samples in growths:
        order = order.grown(prompts := prompts + more_prompts, samples := samples + more_samples)
    written = [order.at(place) for place in range(order.total)][:kept]
    found = Order.of(written).grown(prompts, samples)
    pairs = [found.at(place) for place in range(found.total)]
    assert pairs[: len(written)] == written
    assert sorted(pairs) == list(product(range(prompts), range(samples)))
    assert [found.place(found.rollout(place)) for place in range(found.total)] == list(range(found.total))


@pytest.mark.parametrize("form", ["plain", "openai"])
def test_with_the_ledger_lost_it_carries_on_from_outs_whole_lines(job, run, tmp_path, form):
    """The run's name comes from OUT's path, so at another path the ledger does not know the job."""
    job = replace(job, output_format=form)
    run(job)
    run(job := replace(job, samples=2))
    lines = job.out.read_bytes().splitlines(keepends=True)
    job = replace(job, out=tmp_path / "found.jsonl")
    job.out.write_bytes(left := b"".join(lines[:4]) + lines[4][:30])
    other_prompts = tmp_path / "other.jsonl"
    other_prompts.write_text(job.prompts.read_text().replace("Zanzibar 1", "Pemba"))
    for change, cause in [
        ({"seed": 1}, "line 1 was"),
        ({"prompts": other_prompts}, "line 2 was"),
        ({"samples": 1}, "more"),
    ]:
        with pytest.raises(errors.UsageError, match=cause):
            run(replace(job, **change))
        assert job.out.read_bytes() == left

    (tmp_path / "store" / job.name_from_out).mkdir()
    (tmp_path / "store" / job.name_from_out / "of the lost run").touch()
    outcome = run(job)
    assert (outcome.tokens_generated, outcome.tokens, outcome.run) == (16, 48, f"{job.name_from_out}-2")
    without_time = [line.split(b'"created"')[-1].partition(b",")[2] for line in job.out.read_bytes().splitlines(True)]
    assert without_time == [line.split(b'"created"')[-1].partition(b",")[2] for line in lines]
    assert run(job).state == "already_finished"


def test_restart_discards_an_unfinished_job_and_no_finished_one(job, run, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Run, "retire", lambda *_: 1 / 0)
        run(job)
    written, job = job.out.read_bytes(), replace(job, seed=9, restart=True)
    assert run(job).tokens_generated == 24
    assert read_results(job.out) == expected_results(3, max_tokens=8, seed=9)
    assert job.out.with_name("out.jsonl.discarded-1").read_bytes() == written
    assert run(job).state == "already_finished"


def test_progress_gives_the_rate_the_time_left_and_what_was_reused(monkeypatch):
    monkeypatch.setattr("prefix_ledger.jobs.generate.progress.time", type("Clock", (), {"monotonic": [9, 10, 0].pop}))
    speedometer = Speedometer(1000, tokens_reused=1234)
    speedometer.status(100, 1, False)
    assert speedometer.status(110, 501, False).detail == "50 tokens/s, 0:14:50 left, 1,234 tokens reused"
    assert speedometer.status(110, 501, True).detail == "waiting for the server, 1,234 tokens reused"


@pytest.mark.slow
@pytest.mark.parametrize("form", ["plain", "openai"])
def test_the_end_counts_the_results_that_were_cut_off_in_any_launch(job, run, cli, form):
    decoy = {"finish_reason": "length"}
    rows = [
        {"prompt": "a", "max_tokens": 2},
        {"prompt": "b", "max_tokens": 9999, "old": decoy, "id": json.dumps(decoy)},
    ]
    write_rows(job, *rows)
    assert run(replace(job, output_format=form, keep_columns=True)).cut_off == 1
    write_rows(job, *rows, "c")
    options = "--model=synthetic", "--max-tokens=8", "--keep-columns", f"--output-format={form}"
    assert "2 of them were cut off by --max-tokens" in cli("generate", job.prompts, "-o", job.out, *options).stdout
