"""What a shard lets go of, and how often it flushes."""

import gc
import weakref
from collections import Counter

import pytest

from prefix_ledger import CallRequest, errors
from prefix_ledger.client.worker.interval import FlushInterval
from tests.support.job import ask, generate
from tests.support.processes import wait_until


def test_rollouts_that_are_retired_behind_its_back_do_not_pile_up(job):
    job.launch()
    shard = job.join()
    kept = generate(ask(shard.rollout("kept")), 1)
    for step in range(2):
        rollouts = shard.rollouts([f"{step}.{n}" for n in range(70)])
        generate(ask(rollouts[0]), 1).seal("stop")
        job.run.retire([rollout.name for rollout in rollouts])
        shard.rollouts([f"live-{step}.{n}" for n in range(80 * (step + 1))])
        wait_until(lambda rollout=rollouts[0]: rollout._state.over)
        with pytest.raises(errors.RolloutRetired):
            ask(rollouts[0])
    assert kept.seal("stop").ids == [1]


def test_a_suspended_rollout_leaves_memory_and_goes_on_later(job):
    shard, rollout = job.start()
    tokens = weakref.ref(generate(ask(rollout), 1)._state.buffer.ids)
    rollout.suspend()
    wait_until(lambda: gc.collect() >= 0 and tokens() is None)
    job.save(shard)
    assert ask(shard.rollout("a")).ids == [1]


def test_a_shard_that_nobody_holds_flushes_and_stops(job):
    shard, rollout = job.start()
    call, thread = ask(rollout), shard._writer._thread
    del shard, rollout
    generate(call, 1)
    del call
    wait_until(lambda: gc.collect() >= 0 and not thread.is_alive())
    assert job.column("SELECT tokens FROM ledger.calls") == [1]


def test_auto_keeps_all_shards_together_under_a_quarter_of_the_time():
    interval = FlushInterval("auto")
    assert interval.seconds(shards=1) == 1
    for seconds in (0.01, 0.01, 90):
        interval.note_flush(1, seconds)
    assert interval.seconds(shards=1) == 1
    for seconds in [0.5] * 7:
        interval.note_flush(1, seconds)
    assert all(0.1 < shards * 0.5 / interval.seconds(shards) < 0.25 for shards in (1, 4, 32))


@pytest.mark.parametrize(
    ("shards", "calls", "seconds"), [(1, 8, 1), (1, 256, 5.7), (4, 64, 6), (1, 4096, 15), (125, 524, 9)]
)
def test_auto_keeps_the_log_under_a_gigabyte_a_day_up_to_15_seconds(shards, calls, seconds):
    interval = FlushInterval("auto")
    interval.note_flush(calls, 0.01)
    assert interval.seconds(shards) == pytest.approx(seconds, abs=0.1)


def test_auto_counts_the_shards_and_times_its_flushes(job):
    job.launch(["w0", "w1", "w2"])
    shard = job.ledger.join("job", "w0")
    generate(ask(shard.rollout("a")), 1)
    wait_until(lambda: shard._writer.poller.shards == 3 and len(shard._writer.interval._lock_seconds) > 1)
    assert job.column("SELECT tokens FROM ledger.calls") == [1]


def test_shards_that_start_together_first_flush_at_different_times():
    firsts = [FlushInterval("auto", f"w{n}").seconds(shards=1000) for n in range(1000)]
    assert max(Counter(map(int, firsts)).values()) < 100
    assert {FlushInterval("auto", f"w{n}").seconds(shards=8) for n in range(8)} == {1}


@pytest.mark.parametrize(("head_start", "budget"), [(2000, 10**6), (0, 500)], ids=["older", "with a larger budget"])
def test_a_long_call_does_not_keep_the_packs_of_short_ones(job, head_start, budget):
    job.launch(["w0"])
    shard = job.join(flush_seconds=3600, flush_tokens=10**6)
    long = shard.rollout("long").call("c", [1], max_tokens=10**6)
    long.append([1] * head_start, [0.0] * head_start)
    shard.flush()
    short = shard.calls([CallRequest(f"short{n}", "c", [1], max_tokens=budget) for n in range(64)])
    for call in (*short, long):
        call.append([1] * 500, [0.0] * 500)
    shard.flush()
    packs = "SELECT array_agg(rollout) FROM ledger.protection GROUP BY split_part(key, '#', 1) ORDER BY count(*)"
    assert [len(rollouts) for rollouts in job.column(packs)][-2:] == [1, 64]
