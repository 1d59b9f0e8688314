"""The two drivers: their deadlines, their interrupts, and the signatures that they show."""

import asyncio
import inspect
import pydoc
import re
import threading
import typing

import pytest

import prefix_ledger
from prefix_ledger.client import sync_async
from prefix_ledger.client.sync_async import (
    OutOfTime,
    all_of,
    awaitable,
    blocking,
    leaving,
    offload,
    sleep,
    wait,
    within,
)
from prefix_ledger.runtime.threads import Future

HANDLES = [getattr(prefix_ledger, name) for name in prefix_ledger.__all__ if f"Async{name}" in prefix_ledger.__all__]
HANDLES += [getattr(prefix_ledger, f"Async{kind.__name__}") for kind in HANDLES]


@pytest.fixture(params=["blocking", "asyncio"])
def drive(request):
    def whole(steps):
        return (yield from steps)

    return blocking(whole) if request.param == "blocking" else lambda steps: asyncio.run(awaitable(whole)(steps))


@pytest.fixture
def stuck():
    event = threading.Event()
    yield event.wait
    event.set()


@pytest.mark.parametrize("kind", ["future", "offload", "sleep", "polling"])
def test_a_deadline_ends_any_wait_past_a_loop_that_would_try_again(drive, stuck, kind):
    cleaned = []

    def stubborn():
        waits = {"future": wait(Future()), "offload": offload(stuck), "sleep": sleep(3600)}
        try:
            while True:
                try:
                    yield from waits.get(kind) or offload(int)
                except Exception:
                    continue
        finally:
            cleaned.append(True)

    with pytest.raises(OutOfTime):
        drive(within(0.05, stubborn()))
    assert cleaned


def test_each_deadline_is_reported_to_whoever_set_it(drive):
    def inner(seconds):
        try:
            yield from within(seconds, sleep(3600))
        except OutOfTime:
            return "inner"

    assert drive(within(3600, inner(0.01))) == "inner"
    with pytest.raises(OutOfTime):
        drive(within(0.01, inner(3600)))


def test_the_works_own_timeout_is_not_taken_for_the_deadline(drive):
    with pytest.raises(TimeoutError):
        drive(within(3600, offload(Future().result, 0)))


def test_cleaning_up_does_not_hold_up_an_interrupt(stuck, monkeypatch):
    monkeypatch.setattr(sync_async, "GRACE_SECONDS", 0.05)

    def interrupt():
        raise KeyboardInterrupt

    def operation():
        try:
            yield from offload(interrupt)
        finally:
            yield from offload(stuck)

    with pytest.raises(KeyboardInterrupt):
        blocking(operation)()


def test_only_an_interrupt_cuts_the_end_of_a_block_short(drive, monkeypatch):
    monkeypatch.setattr(sync_async, "GRACE_SECONDS", 0.01)
    ends = []

    def close(seconds):
        yield from sleep(seconds)
        ends.append(seconds)

    for exception, seconds in ((KeyboardInterrupt, 3600), (asyncio.CancelledError(), 3600), (OSError, 0.05), (None, 0)):
        drive(leaving(exception, close(seconds)))
    assert ends == [0.05, 0]


def test_what_is_left_to_close_after_a_deadline_is_still_begun(drive, stuck):
    closed = threading.Event()
    with pytest.raises(OutOfTime):
        drive(within(0.01, all_of(offload(stuck), offload(closed.set))))
    assert closed.wait(60)


@pytest.mark.parametrize("kind", HANDLES, ids=lambda kind: kind.__name__)
def test_help_shows_the_types_that_a_caller_gets(kind):
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        if not name.startswith("_"):
            shown = pydoc.render_doc(method, renderer=pydoc.plaintext) + str(inspect.signature(method))
            assert "->" in shown
            assert not re.search(r"Steps\[|\b[A-Z][a-z]+T\b", shown), shown
            assert "Generator" not in str(typing.get_type_hints(method)["return"])


def test_each_client_names_its_own_handles():
    assert inspect.signature(prefix_ledger.Run.checkpoints).return_annotation == "list[Checkpoint]"
    assert typing.get_type_hints(prefix_ledger.AsyncLedger.join)["return"] is prefix_ledger.AsyncShard
    assert prefix_ledger.AsyncRun.admit.__qualname__ == "AsyncRun.admit"
    assert inspect.iscoroutinefunction(prefix_ledger.AsyncRun.admit)
