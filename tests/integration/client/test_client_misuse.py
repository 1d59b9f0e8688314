"""A wrong argument gets an error that names it, changes nothing, and troubles no other caller."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from prefix_ledger import Ledger, errors
from prefix_ledger.core.resume import Terms
from tests.support.job import ask, generate


@pytest.mark.parametrize(
    "sampling",
    [
        {"logits_processors": [print]},
        {"temperature": object()},
        {"grammar": "\ud800"},
        {1: 2},
        {"min_tokens": "3"},
        {"min_new_tokens": [3]},
    ],
)
def test_bad_settings_are_refused_before_they_can_share_a_transaction(sampling):
    with pytest.raises(errors.UsageError):
        Terms.of(3, "0" * 64, 10, sampling)


def test_an_argument_of_the_wrong_type_is_a_usage_error(url, job):
    shard, rollout = job.start()
    ledger, run, call = job.ledger, job.run, generate(ask(rollout), 1)
    checkpoint = run.prepare(0)
    before = job.column("SELECT count(*) FROM ledger.events")
    mistakes = [
        lambda: Ledger.connect(5),
        lambda: Ledger.connect(url, retry=5),
        lambda: ledger.start_or_restore("job", 2),
        lambda: ledger.start_or_restore("job", ["w0"], 5),
        lambda: ledger.attach(run),
        lambda: ledger.join(run, "w0"),
        lambda: ledger.apply(None),
        lambda: ledger.apply({"op": "finish", "run": "job"}),
        lambda: run.admit(5, "w0"),
        lambda: run.live(0),
        lambda: run.completed("\0"),
        lambda: run.read(None),
        lambda: run.retire(call),
        lambda: run.reshard(["w0"], ["a"]),
        lambda: checkpoint.commit(timeout=None),
        lambda: checkpoint.wait(math.nan),
        lambda: shard.drain("30"),
        lambda: shard.drain(0, state="text"),
        lambda: shard.watch("text"),
        lambda: shard.calls([(rollout, "t1")]),
        lambda: shard.seal([call]),
        lambda: shard.seal({rollout: "stop"}),
        lambda: shard.complete(rollout),
        lambda: shard.complete(["a"]),
        lambda: shard.complete([call]),
        lambda: ask(rollout, "t1", ending="stop"),
        lambda: ask(rollout, ending=lambda ids: True),
        lambda: rollout.complete(calls=1),
        lambda: call.append([2], [0.0], arrays=[[1]]),
        lambda: ThreadPoolExecutor(1).submit(shard.flush_on_sigterm).result(),
    ]
    for mistake in mistakes:
        with pytest.raises(errors.UsageError):
            mistake()
    assert job.column("SELECT count(*) FROM ledger.events") == before
    assert call.seal("stop").ids == [1]
