"""Signals and forks. Those that could end or hang the process are tried in one of their own."""

import itertools
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from prefix_ledger import errors
from tests.support.job import ask, generate
from tests.support.processes import run, wait_until


def interrupted(action, handler, at):
    """Calls the handler at the at-th point of the action where Python could run one. False if there are fewer."""
    points = itertools.count()

    def profile(frame, event, argument):
        if event in ("call", "c_return") and next(points) == at:
            handler()

    sys.setprofile(profile)
    try:
        action()
    finally:
        sys.setprofile(None)
    return next(points) > at


def ctrl_c():
    raise KeyboardInterrupt


def append(call, token):
    call.append([token], [-token], weight_version=token, arrays={"a": np.full((1, 2), token)})


def assert_whole(result):
    assert result.logprobs == [-token for token in result.ids]
    assert result.versions == result.ids
    assert result.arrays["a"].tolist() == [[token, token] for token in result.ids]


def test_ctrl_c_anywhere_in_append_adds_all_or_nothing(job):
    shard, rollout = job.start()
    call = ask(rollout, max_tokens=10**4)
    for at in itertools.count():
        with suppress(KeyboardInterrupt):
            if not interrupted(lambda at=at: append(call, at + 1), ctrl_c, at):
                break
        assert len(call.ids) == len(call.logprobs)
        shard.flush()
    assert 1 < call.tokens < at
    _, rollout = job.crash(shard, weight_version=at + 1)
    assert_whole(ask(rollout, max_tokens=10**4, weight_version=at + 1).seal("stop"))


@pytest.mark.parametrize("handler", ["flush", "seal", "append"])
def test_a_handler_may_call_the_client_anywhere_in_append(job, handler):
    shard, rollout = job.start()
    for at in itertools.count():
        call = ask(rollout, f"t{at}")
        append(call, 1)

        def handle(call=call):
            with suppress(errors.UsageError):  # it cannot append inside an append to the same call
                {"flush": shard.flush, "seal": lambda: call.seal("stop"), "append": lambda: append(call, 2)}[handler]()

        try:
            if not interrupted(lambda call=call: append(call, 2), handle, at):
                break
            assert call.ids[-1] == 2
        except errors.AlreadySealed:
            assert handler == "seal"
        assert_whole(call.seal("stop"))
    assert (at > 10, job.events("refused")) == (True, [])


def test_a_handler_may_flush_anywhere_in_a_turn(job):
    shard, bystander = job.start()
    other = ask(bystander, max_tokens=10**4)

    def turn(name):
        generate(ask(shard.rollout(name)), 1).seal("stop", complete=True)

    def handle():
        generate(other, 1)
        shard.flush()

    for at in itertools.count(0, 7):
        if not interrupted(lambda at=at: turn(f"r{at}"), handle, at):
            break
    assert job.column("SELECT tokens FROM ledger.calls WHERE rollout = 'a'") == [other.tokens]
    assert len(job.run.completed()) == other.tokens + 1 > 20


def test_a_call_that_would_wait_for_its_own_thread_is_refused(job):
    shard, rollout = job.start()
    checkpoint = job.run.prepare(0)
    with pytest.raises(errors.UsageError, match="wait for ever"):
        shard.contribute(checkpoint, state=lambda: ask(rollout))
    assert ask(rollout).ids == []


def test_other_signals_are_notices_while_any_shard_lives(job):
    job.launch(["w0", "w1"]).admit("a", "w0")
    first, second, heard = job.join("w0"), job.join("w1"), []
    previous = signal.signal(signal.SIGUSR1, lambda *_: heard.append(True))
    try:
        own = signal.getsignal(signal.SIGUSR1)
        for shard in (first, second, first):
            shard.flush_on_signals(signal.SIGUSR1)
        generate(ask(first.rollouts()[0]), 1)
        second.close()
        signal.raise_signal(signal.SIGUSR1)
        assert (first.draining, heard) == (True, [True])
        wait_until(lambda: job.column("SELECT tokens FROM ledger.calls") == [1])
        first.close()
        assert signal.getsignal(signal.SIGUSR1) is own
    finally:
        signal.signal(signal.SIGUSR1, previous)
    for wrong in (signal.SIGKILL, 999, "USR1"):
        with pytest.raises(errors.UsageError):
            first.flush_on_signals(wrong)


def test_a_shard_drains_without_the_main_thread(job):
    def actor():
        shard, rollout = job.start()
        shard.watch(drains=True)
        call = generate(ask(rollout), 1)
        shard.start_draining()
        wait_until(lambda: job.column("SELECT tokens FROM ledger.calls") == [1])
        checkpoint = job.run.prepare(0, last=True)
        wait_until(lambda: shard.checkpoint_due)
        generate(call, 2)
        return shard.draining, shard.drain(), checkpoint.status().ready

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(actor).result() == (True, True, True)
    assert job.column("SELECT tokens FROM ledger.calls") == [2]


FORKS = """
import multiprocessing, os, signal, sys, time
from prefix_ledger import Ledger, errors

ledger = Ledger.connect(sys.argv[1], poll_seconds=0.02)
shard = ledger.join("job", "w0")
shard.flush_on_sigterm()
call = shard.rollout("a").call("t", [1], max_tokens=9)
fork = multiprocessing.get_context("fork")
for _ in range(10):
    tool = fork.Process(target=time.sleep, args=(60,))
    tool.start()
    tool.terminate()
    tool.join()
    assert tool.exitcode == -signal.SIGTERM
with fork.Pool(4) as pool:
    assert pool.map(abs, [-1]) == [1]
if not os.fork():
    try:
        call.append([1], [0.0])
    except errors.UsageError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
signal.raise_signal(signal.SIGTERM)
print("draining", shard.draining, flush=True)
ledger.attach("job").finish()
try:
    while True:
        shard.checkpoint_due
        time.sleep(0.01)
except errors.Fenced:
    signal.raise_signal(signal.SIGTERM)
"""


def test_sigterm_ends_forked_children_and_a_process_with_no_shard_left(job, url):
    job.launch()
    done = run(sys.executable, "-c", FORKS, url)
    assert done.returncode == -signal.SIGTERM, done.stderr
    assert done.stdout.endswith("join in the child\ndraining True\n")
