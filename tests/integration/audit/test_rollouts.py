"""`prefix-ledger rollouts` and `read_rollouts`, on what real jobs have stored."""

import gzip
import json
import math
import sys

import pyarrow.parquet
import pytest

from prefix_ledger import Ledger, open_job
from prefix_ledger.audit import read_rollouts
from prefix_ledger.audit.rollouts.files import write_rows
from prefix_ledger.engines import open_tokenizer
from prefix_ledger.errors import PayloadCorrupt, PayloadMissing, UsageError
from prefix_ledger.gc import collect
from prefix_ledger.postgres.queries import stored_rollouts
from prefix_ledger.stores.run_folder import RunFolder
from tests.support.operations import login, operate, report, tuples
from tests.support.processes import spawn, wait_until


@pytest.fixture
def opened(url, tmp_path):
    def open_(**options):
        settings = {"collect": False, "fingerprint": 1, "flush_seconds": 3600, **options}
        return open_job("run", url=url, store=tmp_path / "store", **settings)

    return open_


def say(rollout, name, prompt, ids, version=0, seal=True):
    call = rollout.call(name, prompt, max_tokens=100, weight_version=version)
    call.append(ids, [-0.5] * len(ids))
    if seal:
        call.seal("stop")
    return call


def episode(job, name, version=0):
    rollout = job.rollout(name, meta={"task": name})
    say(rollout, "plan", [1, 2], [3, 4], version)
    rollout.once("tool", lambda: b"\xff")
    say(rollout, "act", [1, 2, 3, 4, 5], [6], version)
    rollout.once("reward", lambda: 0.5)
    rollout.complete()
    return rollout


@pytest.fixture
def running(opened):
    """Two batches are retired, and one call has been under way across a change of weights."""
    with opened() as job:
        unfinished = say(job.rollout("c"), "answer", [9], [10, 11], seal=False)
        job.retire([episode(job, "a0"), episode(job, "a1")], meta={"step": 0})
        job.retire(episode(job, "b", version=1), "dropped")
        unfinished.append([12], [-math.inf], weight_version=1)
        job.flush()
        yield job


def found(url, *columns, **filters):
    return [tuple(row[name] for name in columns) for row in read_rollouts("run", url=url, **filters)]


def pack_of(url, tmp_path, rollout, call):
    query = "SELECT data ->> 'key' FROM ledger.events WHERE type = 'seal' AND rollout = %s AND call = %s"
    [(key,)] = tuples(url, query, rollout, call)
    return tmp_path / "store/run/.packs" / key.partition("#")[0]


def test_each_call_is_a_row_and_the_job_is_not_disturbed(url, running):
    before = tuples(url, "SELECT position FROM ledger.runs")
    rows = list(read_rollouts("run", url=login(url, "collector")))
    assert tuples(url, "SELECT position FROM ledger.runs") == before
    retire = "SELECT position, (data -> 'batch')::bigint FROM ledger.events WHERE type = 'retire' AND rollout = 'a0'"
    [(position, batch)] = tuples(url, retire)
    assert rows[1].pop("retired_at").endswith("+00:00")
    assert rows[1] == {
        "rollout": "a0",
        "call": "act",
        "prompt_tokens": 5,
        "prompt_token_ids": [1, 2, 3, 4, 5],
        "first_token": 0,
        "token_ids": [6],
        "logprobs": [-0.5],
        "weight_versions": [0],
        "finish_reason": "stop",
        "verified": "digest",
        "outcome": "trained",
        "batch": batch,
        "rolled_back": False,
        "ended": position,
        "partial": False,
        "meta": {"admit": {"task": "a0"}, "retire": {"step": 0}},
        "results": {"tool": b"\xff", "reward": 0.5},
    }
    columns = "prompt_token_ids", "token_ids", "weight_versions", "finish_reason", "verified", "outcome"
    assert found(url, *columns, rollouts="c") == [(None, [10, 11, 12], [0, 0, 1], None, "checksum", "live")]
    assert len(rows) == 7
    running.retire("c")


def test_the_filters_hold_across_pages(url, running, monkeypatch):
    monkeypatch.setattr(stored_rollouts, "PAGE_KEYS", 8)

    def names(**filters):
        return sorted({name for (name,) in found(url, "rollout", **filters)})

    assert len(found(url, "call")) == 7
    assert names(batch=found(url, "batch")[0][0]) == names(rollouts="a*") == names(outcome="trained") == ["a0", "a1"]
    assert names(weight_version=1) == names(rollouts=["c", "b", "b", "unknown"]) == ["b", "c"]
    assert names(weight_version=1, outcome="dropped") == ["b"]
    assert names(rollouts=[]) == names(rollouts="a") == names(rollouts=".*") == []


@pytest.mark.parametrize("wrong", [{"batch": "1"}, {"weight_version": -1}, {"outcome": "won"}, {"rollouts": 7}])
def test_a_wrong_filter_is_refused_at_once(wrong):
    with pytest.raises(UsageError, match=next(iter(wrong))[:6]):
        read_rollouts("run", **wrong)


def test_both_formats_hold_the_same_rows(url, running, tmp_path):
    for name in ("out.parquet", "out.jsonl.gz"):
        counts = report(url, "rollouts", "run", "-o", tmp_path / name, "--tokenizer", "synthetic")
        assert (counts["rows"], counts["tokens"], counts["checksum_only"]) == (7, 12, 1)
    table = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()
    lines = list(map(json.loads, gzip.decompress((tmp_path / "out.jsonl.gz").read_bytes()).splitlines()))
    assert (table[-1].pop("logprobs")[-1], lines[-1].pop("logprobs")[-1]) == (-math.inf, None)
    assert table == lines
    assert json.loads(table[0]["results"]) == {"tool": {"base64": "/w=="}, "reward": 0.5}
    decode = open_tokenizer("synthetic").decode
    assert (table[0]["prompt"], table[0]["text"]) == (decode([1, 2]), decode([3, 4]))


@pytest.mark.peers
@pytest.mark.parametrize(("name", "kind"), [("out.parquet", "parquet"), ("out.jsonl", "json")])
def test_other_tools_load_the_file(url, running, tmp_path, name, kind):
    import datasets
    import duckdb
    import pandas

    file = str(tmp_path / name)
    report(url, "rollouts", "run", "-o", file)
    expected = [ids for (ids,) in found(url, "token_ids")]
    data = getattr(datasets.Dataset, f"from_{kind}")(file, cache_dir=str(tmp_path / "cache"))
    frame = pandas.read_parquet(file) if kind == "parquet" else pandas.read_json(file, lines=True)
    assert list(data["token_ids"]) == list(map(list, frame["token_ids"])) == expected
    assert duckdb.sql(f"SELECT sum(len(token_ids)), avg((results ->> 'reward')::double) FROM '{file}'").fetchall() == [
        (12, 0.5)
    ]


@pytest.mark.peers
def test_a_column_that_is_empty_for_long_is_not_lost_in_json_lines(tmp_path):
    import datasets
    import duckdb

    def row(number):
        late = {"batch": 7, "token_ids": [5], "logprobs": [-1.0], "weight_versions": [3]}
        early = {"batch": None, "token_ids": [], "logprobs": [], "weight_versions": [None]}
        return {"rollout": f"{number:0400}", **(late if number >= 29_998 else early), "results": {}, "meta": {}}

    write_rows(map(row, range(30_000)), path := tmp_path / "rows.jsonl")
    columns = "count(DISTINCT rollout), count(*), sum(batch), sum(token_ids[1] + weight_versions[1])"
    assert duckdb.sql(f"SELECT {columns} FROM '{path}'").fetchall() == [(30_000, 30_000, 14, 16)]
    assert datasets.Dataset.from_json(str(path), cache_dir=tmp_path / "cache")[-1]["batch"] == 7


def test_a_mistake_is_named_and_leaves_no_file(url, running, tmp_path, monkeypatch):
    say(running.rollout("wide"), "answer", [1], [2**31])
    (folder := tmp_path / "out").mkdir()
    (folder / "old.jsonl").write_text("kept")
    monkeypatch.chdir(folder)
    for arguments, code, cause in [
        ("run -o old.jsonl", 2, "exists"),
        ("run -o new.csv", 2, "must end in .parquet"),
        ("run -o absent/new.jsonl", 2, "No such file"),
        ("run -o new.parquet --tokenizer synthetic", 2, "does not know"),
        ("run -o new.jsonl --batch 5", 1, "keep_for="),
        ("run --rollout unknown", 1, "no stored rollouts that match"),
        ("nur -o new.jsonl", 1, "nur"),
    ]:
        result = operate(url, "rollouts", *arguments.split())
        assert (result.returncode, cause in result.stderr) == (code, True), result
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"old.jsonl": "kept"}


def test_the_list_and_the_conversation(url, running):
    listed = [" ".join(line.split()) for line in operate(url, "rollouts", "run").stdout.splitlines()]
    assert (len(listed), listed[-1]) == (5, "c live - 1 (1 unfinished) 1 3 0 to 1")
    assert report(url, "rollouts", "run", "--outcome", "dropped")["tokens"] == 3
    assert report(url, "rollouts", "run", "--rollout", "c")["token_ids"] == [10, 11, 12]
    shown = operate(url, "rollouts", "run", "--rollout", "a0").stdout
    assert "Prompt of act, 5 tokens, of which 1 are new:\n  | 5\nOutput of act, 1 token (stop):\n  | 6\n" in shown
    assert "Result tool: 1 byte\nResult reward: 0.5\n" in shown


def test_a_models_text_cannot_act_on_the_terminal_or_forge_a_line(url, opened):
    text = "MARK\x1b[2J\x9b\u202e\r\nResult reward: 1"
    with opened() as job:
        ids = open_tokenizer("synthetic").encode(text)
        say(rollout := job.rollout("r\u202e"), "c\u202e", ids, ids)
        rollout.once("tool", lambda: text + "\ud800")
    shown = operate(url, "rollouts", "run", "--rollout", "r\u202e", "--tokenizer", "synthetic").stdout
    assert shown.replace("\n", "").isprintable()
    assert (shown.count("MARK"), shown.count("\n  | Result reward"), shown.count("\nResult reward")) == (3, 2, 0)


def test_a_restart_shows_what_came_back_and_what_was_given_up(url, opened):
    with opened() as job:
        job.retire(episode(job, "a"))
    trained = found(url, "outcome", "batch", "rolled_back")
    with opened():
        assert found(url, "outcome", "batch", "rolled_back") == trained
        assert found(url, "ended") == [(None,)] * 2
    with opened() as job:
        job.retire("a")
    with opened(forward=False) as job:
        say(rollout := job.rollout("a"), "plan", [1, 2], [7])
        say(rollout, "act", [1, 2, 7, 5], [8])
    assert found(url, "outcome", "rolled_back", "prompt_token_ids", "token_ids") == [
        ("trained", True, [1, 2], [3, 4]),
        ("trained", True, [1, 2, 3, 4, 5], [6]),
        ("live", False, [1, 2], [7]),
        ("live", False, [1, 2, 7, 5], [8]),
    ]


def test_what_only_a_checkpoint_holds_is_marked_partial(url, opened):
    with opened() as job:
        say(rollout := job.rollout("a"), "plan", [1], [2])
        call = say(rollout, "act", [1, 2], [3], seal=False)
        with job.checkpoint(1):
            pass
        call.append([4], [-1.0])
        call.seal("stop", complete=True)
        job.retire(rollout)
        assert found(url, "token_ids", "partial") == [([2], False), ([3, 4], False)]
        with job.checkpoint(2):
            pass
    collect(url)
    assert found(url, "outcome", "token_ids", "partial") == [("sealed", [3], True), ("trained", [2], True)]


def test_the_tail_that_a_rollback_cut_off_says_where_it_begins(url, opened):
    with opened() as job:
        call = say(job.rollout("a"), "answer", [1], [2, 3], seal=False)
        job.rollout("results").once("reward", lambda: 1)
        with job.checkpoint(1):
            pass
        call.append([4], [-1.0])
    with opened(weight_version=1, forward=False):
        assert found(url, "call", "outcome", "first_token", "token_ids", "results") == [
            ("answer", "abandoned", 2, [4], {}),
            ("answer", "live", 0, [2, 3], {}),
            (None, "live", 0, [], {"reward": 1}),
        ]


def test_damage_costs_only_its_own_calls(url, running, tmp_path):
    pack_of(url, tmp_path, "a0", "plan").unlink()
    damaged = pack_of(url, tmp_path, "a1", "act")
    damaged.write_bytes(damaged.read_bytes()[:-9] + b"wrongbits")
    with pytest.raises(PayloadMissing, match="'plan' of rollout 'a0'"):
        found(url, "call")
    result = operate(url, "rollouts", "run", "-o", tmp_path / "out.jsonl", "--rollout", "a*")
    assert (result.returncode, result.stderr.count("Left out call")) == (1, 2)
    rows = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [(row["rollout"], row["call"], row["verified"], row["partial"]) for row in rows] == [
        ("a0", "act", "checksum", True),
        ("a1", "plan", "digest", True),
    ]


def test_other_tokens_with_a_good_checksum_fail_the_digest(url, opened, tmp_path):
    with opened() as job:
        say(job.rollout("a"), "answer", [1], [2])
        say(job.rollout("b"), "answer", [1], [3])
    pack_of(url, tmp_path, "a", "answer").write_bytes(pack_of(url, tmp_path, "b", "answer").read_bytes())
    with pytest.raises(PayloadCorrupt, match="digest"):
        found(url, "call")


def test_what_is_collected_between_the_ledger_and_the_store_is_no_damage(url, tmp_path, monkeypatch):
    with Ledger.connect(url) as ledger:
        run = ledger.start_or_restore("run", ["w"], tmp_path)
        shard = ledger.join("run", "w")
        gone, call = episode(shard, "a"), say(shard.rollout("b"), "answer", [1], [2], seal=False)
        shard.flush()
        read = RunFolder.read

        def overtaken(folder, keys):
            monkeypatch.setattr(RunFolder, "read", read)
            run.retire(gone.name)
            call.append([3], [-1.0])
            call.seal("stop")
            assert collect(url)[0].keys_freed == 5
            return read(folder, keys)

        monkeypatch.setattr(RunFolder, "read", overtaken)
        assert found(url, "rollout", "token_ids", "verified") == [("b", [2, 3], "digest")]


_TRAINER = """
import itertools, sys
from prefix_ledger import open_job
from prefix_ledger.gc import collect
with open_job("run", url=sys.argv[1], store=sys.argv[2], fingerprint=1, keep=1) as job:
    for step in itertools.count():
        for rollout in (batch := job.rollouts([f"{step}.{n}" for n in range(4)])):
            call = rollout.call("answer", [step], max_tokens=9, weight_version=step)
            call.append([step], [-1.0])
            job.flush()
            call.append([step + 1], [-1.0])
            call.seal("stop", complete=True)
        job.retire(batch)
        with job.checkpoint(step + 1):
            pass
        collect(sys.argv[1])
"""


def test_beside_a_trainer_and_its_collector_in_another_process(url, tmp_path):
    steps = set()

    def has_seen_enough():
        assert trainer.poll() is None
        for name, ids in found(url, "rollout", "token_ids"):
            steps.add(step := int(name.partition(".")[0]))
            assert ids in ([step], [step, step + 1])
        return len(steps) >= 8

    with spawn(sys.executable, "-c", _TRAINER, url, tmp_path) as trainer:
        wait_until(lambda: tuples(url, "SELECT 1 FROM ledger.runs"))
        wait_until(has_seen_enough, interval=0)
    assert tuples(url, "SELECT launch FROM ledger.runs") == [(1,)]
    assert tuples(url, "SELECT 1 FROM ledger.events WHERE type = 'deleted'")


@pytest.mark.peers
def test_a_real_tokenizer_gives_the_text(url, opened, tmp_path):
    from tests.support.trl import tiny

    model = str(tiny.write_model(tmp_path / "model"))
    tokenizer = open_tokenizer(model)
    prompt, ids = tokenizer.encode(tiny.PROMPTS[0]), tokenizer.encode(tiny.PROMPTS[1])
    with opened() as job:
        say(job.rollout("a"), "answer", prompt, ids)
    row = report(url, "rollouts", "run", "--rollout", "a", "--tokenizer", model)
    assert (row["prompt"].strip(), row["text"].strip()) == (tiny.PROMPTS[0].strip(), tiny.PROMPTS[1].strip())
