"""What Gym's captured calls gain from the ledger: checkpoints, fencing, audit and collection."""

import asyncio
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from prefix_ledger import errors
from prefix_ledger.gc import collect
from prefix_ledger.integrations.gym import StagingSink, commands, payloads
from prefix_ledger.integrations.gym.writer import RowWriter
from tests.support import processes
from tests.support.services.gym_server import FIRST_TOKEN, commit, staged


@pytest.fixture
def packs(tmp_path):
    return lambda: sorted((tmp_path / "store/job/.packs").iterdir())


@pytest.fixture
def freed(url):
    def one_pass():
        (report,) = collect(url)
        assert not report.problems
        return report.keys_freed

    return one_pass


@pytest.fixture
def meanwhile(monkeypatch):
    """Runs an action once, between a writer's look at the ledger and its transaction."""

    def arrange(action):
        carry_out = RowWriter._carry_out

        def interrupted(writer, plans):
            monkeypatch.setattr(RowWriter, "_carry_out", carry_out)
            action()
            carry_out(writer, plans)

        monkeypatch.setattr(RowWriter, "_carry_out", interrupted)

    return arrange


def refusals(sql):
    return sql.execute("SELECT count(*) FROM ledger.events WHERE type = 'refused'").fetchone()[0]


def test_calls_live_through_a_restore_and_go_when_nothing_needs_them(ledger, run, connect, freed, packs, cli, sql):
    ledger.join("job", "gym").watch()
    old = connect()
    history = old.play("open", ["c0", "c1"])
    old.play("done", ["c0", "c1"])
    asyncio.run(old.calls.complete("done", {"reward": 0.5}))
    asyncio.run(old.calls.record_failure("poisoned", "c0", "worker_capture_failed"))
    assert old.sink.stage(staged("open", "never-recorded")).ok
    before = {name: old.manifest(name) for name in ("open", "done", "poisoned")}
    done = old.rebuilt("done")
    run.prepare(5).commit()
    old.play("open", ["too-late"], history)
    run.retire("done")
    assert freed() == 0

    run = ledger.start_or_restore("job", ["gym"])
    assert old.sink.stage(staged("open", "zombie")).error.startswith("stale_launch")
    for fenced in (lambda: old.manifest("open"), lambda: asyncio.run(old.calls.record(commit("open", "zombie")))):
        with pytest.raises(errors.StaleLaunch):
            fenced()
    assert freed() == 2  # the tokens and the record of the call after the checkpoint
    new = connect()
    assert {name: new.manifest(name) for name in before} == before
    assert [each.meta for each in run.read(run.completed())] == [{"reward": 0.5, "rollout_id": "done"}]
    assert new.rebuilt("done") == done
    new.play("open", ["c2"], history)
    assert new.rebuilt("open").model_call_ids == ["c0", "c1", "c2"]

    verdict = json.loads(cli("verify", "job", "--store", "--json").stdout)
    assert verdict["ok"]
    assert verdict["store"]["match_digest"] == verdict["store"]["protected"] > 15
    (log,) = sql.execute("SELECT string_agg(e::text, ' ') FROM ledger_state.events e").fetchone()
    assert "worker_capture_failed" in log
    assert "secret" not in log
    assert str(FIRST_TOKEN // 1000) not in log

    run.retire(list(before))
    assert freed() == 2  # the checkpoint holds all but c2
    ledger.join("job", "gym").watch()
    run.prepare(5).commit()
    assert freed() > 0
    assert packs() == []


def test_the_query_in_the_docs_lists_a_rollouts_calls(server, sql):
    server.play("r7-a1", ["c0", "c1"])
    query = (processes.ROOT / "docs/guides/nemo-gym.md").read_text().split("```sql")[1].split("```")[0]
    rows = sql.execute(query.replace("grpo-7b", "job")).fetchall()
    assert rows == [("a1/tokens/c0", None, "7", "0", "protected"), ("a1/tokens/c1", "c0", "7", "0", "protected")]


def test_a_retry_supersedes_the_attempt_before_it(server, freed, sql):
    server.play("r", ["c0"])
    server.play("r-a1", ["c1"])
    assert sql.execute("SELECT rollout, attempt FROM ledger.rollouts").fetchall() == [("r", 2)]
    assert server.sink.stage(staged("r", "late")).error.startswith("stale_attempt")
    with pytest.raises(errors.StaleAttempt):
        asyncio.run(server.calls.complete("r"))
    with pytest.raises(errors.PayloadMissing):
        server.source.fetch(["r/c0"])
    assert server.manifest("r")["records"] == []
    assert freed() == 3
    assert server.rebuilt("r-a1").model_call_ids == ["c1"]


def test_the_trainer_may_admit_first_and_its_shard_may_rejoin(ledger, run, server):
    run.reshard(["gym", "other"])
    run.admit("r", shard="other")
    ledger.join("job", "other")
    history = server.play("r-a2", ["c0"])
    ledger.join("job", "other")
    server.play("r-a2", ["c1"], history)
    assert (run.live("other"), server.rebuilt("r-a2").model_call_ids) == (["r"], ["c0", "c1"])


@pytest.mark.parametrize("earlier", [[], ["c0"]])
@pytest.mark.parametrize(("mine", "rivals"), [("r-a1", "r-a1"), ("r-a2", "r-a1"), ("r-a1", "r-a2")])
def test_writers_that_race_into_an_attempt_lose_nothing_of_the_latest(connect, meanwhile, sql, earlier, mine, rivals):
    me, rival = connect(), connect()
    me.play("r", earlier)
    meanwhile(lambda: rival.sink.stage(staged(rivals, "theirs")))
    result = me.sink.stage(staged(mine, "mine"))
    assert refusals(sql) > 0
    assert result.ok == (mine >= rivals)
    kept = [key for key in (f"{mine}/mine", f"{rivals}/theirs") if key.startswith(max(mine, rivals))]
    assert [snapshot.staging_key for snapshot in me.source.fetch(kept)] == kept


@pytest.mark.parametrize("same", [True, False])
def test_of_two_that_race_with_one_id_the_first_stands(run, connect, meanwhile, freed, packs, same):
    me, rival = connect(), connect()
    meanwhile(lambda: rival.sink.stage(staged("r", "c")))
    assert me.sink.stage(staged("r", "c", ids=(4, 5) if same else (6, 7))).ok == same
    assert me.source.fetch(["r/c"])[0].token_ids_delta == [1, 2, 3, 4, 5]
    freed()
    assert len(packs()) == 1  # the loser condemned its own


@pytest.mark.parametrize("opens", ["before", "in between"])
def test_newer_weights_wait_for_the_checkpoint_and_hold_up_nobody(ledger, run, connect, meanwhile, sql, opens):
    shard, server, opened = ledger.join("job", "gym"), connect(), []
    server.play("r", ["c0"])
    if opens == "before":
        opened.append(run.prepare(0))
    else:
        meanwhile(lambda: opened.append(run.prepare(0)))
    with ThreadPoolExecutor(1) as pool:
        newer = pool.submit(server.sink.stage, staged("r", "newer", weight_version=1))
        processes.wait_until(lambda: opened)
        assert server.sink.stage(staged("r", "older")).ok
        assert not newer.done()
        assert refusals(sql) == (opens == "in between")
        shard.contribute(opened[0])
        assert newer.result().ok
    opened[0].commit()
    ledger.start_or_restore("job", ["gym"])
    with pytest.raises(errors.PayloadMissing) as raised:
        connect().source.fetch(["r/c0", "r/older", "r/newer"])
    assert raised.value.details == {"keys": ["r/newer"]}


def test_the_wait_for_a_checkpoint_has_an_end(run, server, monkeypatch):
    monkeypatch.setattr(commands, "PATIENCE_SECONDS", 0.1)
    server.play("r", ["c0"])
    run.prepare(0)
    assert "awaits shard 'gym'" in server.sink.stage(staged("r", "newer", weight_version=1)).error


def test_concurrent_callers_share_packs_and_transactions(server, packs, sql):
    commits = [commit(f"r{number % 50}", f"c{number}") for number in range(300)]
    conflict = commit("r0", "c0", said="something else")

    async def record_all():
        await server.calls.record(commits[0])
        recording = map(server.calls.record, [conflict, *commits, *commits[:20]])
        return await asyncio.gather(*recording, return_exceptions=True)

    refused, *answers = asyncio.run(record_all())
    assert isinstance(refused, errors.UsageError)
    assert answers == [None] * 320
    counted = "SELECT count(*), count(DISTINCT xmin::text) FROM ledger_state.events WHERE op = 'seal'"
    seals, transactions = sql.execute(counted).fetchone()
    assert seals == 300 + 50
    assert len(packs()) == transactions < 100


def test_a_pack_whose_writer_died_before_naming_it_goes_with_the_launch(ledger, server, freed, packs, monkeypatch):
    def lost(writer, commands):
        raise errors.DatabaseUnreachable("the database is away")

    with monkeypatch.context() as patch:
        patch.setattr(RowWriter, "_send", lost)
        assert not server.sink.stage(staged("r", "c")).ok
    ledger.join("job", "gym")
    ledger.join("job", "gym")
    assert (freed(), len(packs())) == (0, 1)
    ledger.start_or_restore("job", ["gym"])
    assert (freed(), packs()) == (2, [])


def test_a_refused_call_leaves_nothing_begun_or_stored(url, run, server, freed, packs, sql):
    server.play("gone", ["c0"])
    run.retire("gone")
    assert server.sink.stage(staged("gone", "c1")).error.startswith("rollout_retired")
    assert server.sink.stage(staged("r", "c" * 300)).error.startswith("invalid")
    assert "32 bits" in server.sink.stage(staged("r", "c", ids=[2**32])).error
    with pytest.raises(errors.Invalid, match="meta"):
        asyncio.run(server.calls.record(commit("r", "c", response_id="x" * 70_000)))
    with StagingSink("job", url=url, shard="absent") as sink:
        assert sink.stage(staged("r", "c")).error.startswith("unknown_shard")
    freed()
    assert (packs(), sql.execute("SELECT * FROM ledger.calls").fetchall()) == ([], [])


def test_a_damaged_or_missing_payload_fails_closed_without_quoting_tokens(server, packs, monkeypatch):
    encode = payloads._token_payload
    with monkeypatch.context() as patch:  # the ledger's digest does not cover log-probabilities, and Gym's does
        patch.setattr(payloads, "_token_payload", lambda r: replace(encode(r), arrays={"mask": payloads.np.zeros(1)}))
        server.sink.stage(staged("r", "c", ids=[FIRST_TOKEN]))
    with pytest.raises(errors.PayloadCorrupt, match="Gym's own digest") as raised:
        server.source.fetch(["r/c"])
    assert raised.value.__context__ is None
    (pack,) = packs()
    pack.unlink()
    with pytest.raises(errors.PayloadMissing):
        server.source.fetch(["r/c"])


def test_closing_twice_leaves_no_thread(server):
    server.play("r", ["c0"])
    server.close()
    server.close()
    assert "prefix-ledger-gym" not in [thread.name for thread in threading.enumerate()]


def test_the_example_continues_a_killed_call(url):
    ran = processes.run(sys.executable, processes.ROOT / "examples/gym_worker.py", env={"PREFIX_LEDGER_URL": url})
    assert ran.returncode == 0, ran.stderr
    assert "task-0/generation turn-1: 10 tokens were kept" in ran.stdout
    assert "the same as without a crash" in ran.stdout
