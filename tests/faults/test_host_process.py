"""The client as a guest: it leaves the process's settings, threads and signal handlers in working order."""

import asyncio
import gc
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from prefix_ledger import AsyncLedger, Ledger, Retry
from tests.support.processes import run, wait_until

_OURS = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'prefix-ledger'"


def _python(script, *arguments):
    done = run(sys.executable, "-c", script, *arguments)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


UNTOUCHED = """
import gc, logging, os, random, signal, socket, sys, threading, time, warnings
from prefix_ledger import CallRequest, Ledger
from prefix_ledger.gc import collect

def settings():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    return (random.getstate(), gc.get_threshold(), gc.get_freeze_count(), handlers, dict(os.environ), os.getcwd(),
            list(warnings.filters), logging.root.level, list(logging.root.handlers), socket.getdefaulttimeout(),
            sys.getswitchinterval(), sys.getrecursionlimit(), sys.excepthook, threading.excepthook)

before, switched = settings(), []
gc.enable = gc.disable = lambda: switched.append(True)
with Ledger.connect(sys.argv[1]) as ledger:
    run = ledger.start_or_restore("job", ["w0"], sys.argv[2])
    shard = ledger.join("job", "w0")
    calls = shard.calls([CallRequest(f"r{n}", "t", [1], max_tokens=9) for n in range(300)])
    for call in calls:
        call.append([1], [0.0])
    shard.contribute(opened := run.prepare(0))
    opened.commit()
    shard.seal(dict.fromkeys(calls, "stop"))
    collect(sys.argv[1])
assert (settings(), switched) == (before, [])
deadline = time.monotonic() + 60
while threading.active_count() > 1 and time.monotonic() < deadline:
    time.sleep(0.01)
print(threading.active_count())
"""


def test_bulk_work_touches_no_setting_of_the_process_and_closing_leaves_no_thread(url, tmp_path):
    assert _python(UNTOUCHED, url, tmp_path) == "1"


def test_a_dropped_ledger_is_released_with_its_last_handle_and_warns(url, sql, tmp_path):
    gc.collect()
    threads = threading.active_count()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with Ledger.connect(url) as ledger:
            ledger.start_or_restore("job", ["w0"], tmp_path)
        handle = Ledger.connect(url).attach("job")
        del ledger
        gc.collect()
        assert (handle.admit("a", "w0"), caught) == (["a"], [])
        del handle
        wait_until(lambda: caught and not sql.execute(_OURS).rowcount and threading.active_count() <= threads + 2)
        gc.collect()
    assert [(each.category, "still open" in str(each.message)) for each in caught] == [(ResourceWarning, True)]


def test_cancelled_calls_keep_no_thread_of_the_loop_and_soon_none_of_ours(postgres_server, database, url, tmp_path):
    async def main(admin):
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        async with await AsyncLedger.connect(url, retry=Retry(timeout=3600, max_delay=0.1)) as ledger:
            handle = await ledger.start_or_restore("job", ["w0"], tmp_path)
            threads = threading.active_count()
            admin.execute(f"ALTER DATABASE {database} ALLOW_CONNECTIONS false")
            admin.execute(
                "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE datname = %s", [database]
            )
            for number in range(20):
                for poll in (handle.completed(), handle.admit(str(number), "w0")):
                    with pytest.raises(TimeoutError):
                        await asyncio.wait_for(poll, 0.01)
            idle = asyncio.to_thread(wait_until, lambda: threading.active_count() <= threads + 3)
            await asyncio.wait_for(idle, 100)

    with psycopg.connect(postgres_server.url(), autocommit=True) as admin:
        try:
            asyncio.run(main(admin))
        finally:
            admin.execute(f"ALTER DATABASE {database} ALLOW_CONNECTIONS true")


def test_closing_waits_for_a_command_whose_caller_has_gone(url, sql, tmp_path):
    async def main():
        async with await AsyncLedger.connect(url) as ledger:
            handle = await ledger.start_or_restore("job", ["w0"], tmp_path)
            admitting = asyncio.ensure_future(handle.admit("a", "w0"))
            await asyncio.sleep(0)
            admitting.cancel()

    asyncio.run(main())
    assert sql.execute("SELECT rollout FROM ledger.rollouts").fetchall() == [("a",)]


# A tracer stands in for the signal, so that the handler falls on every line that the caller's thread runs.
AT_EVERY_LINE = """
import faulthandler, itertools, sys
from prefix_ledger import Ledger

faulthandler.dump_traceback_later(100, exit=True)
with Ledger.connect(sys.argv[1]) as ledger:
    run = ledger.start_or_restore("job", ["w0"], sys.argv[2])
    names, seen = map(str, itertools.count()), set()

    def use():
        name = next(names)
        run.admit(name, "w0")
        assert name in run.live()
        run.retire(name)

    def interrupt():
        raise KeyboardInterrupt

    def tracing(handler):
        def trace(frame, event, argument):
            place = handler, frame.f_code, frame.f_lineno
            if place not in seen and "prefix_ledger" in frame.f_globals["__name__"]:
                seen.add(place)
                handler()
            return trace
        return trace

    sys.unraisablehook = lambda unraisable: None  # an interrupt in a generator that is being dropped
    for handler in (use, interrupt):
        count = -1
        while count < (count := len(seen)):
            try:
                sys.settrace(tracing(handler))
                use()
                run.prepare(0).abort() if handler is use else ledger.close()
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(None)
            use()
print(len(seen))
"""


def test_a_signal_handler_may_call_the_client_or_raise_at_any_line(url, tmp_path):
    assert int(_python(AT_EVERY_LINE, url, tmp_path)) > 200
