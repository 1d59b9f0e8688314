"""What a shard's tokens cost in memory during an outage, against the figures in docs/reference/client.md."""

import gc
import logging
import tracemalloc
from contextlib import contextmanager, nullcontext

import psycopg
import pytest

from prefix_ledger import CallRequest, Ledger, Retry, errors

CALLS, BUDGET, STEP = 16, 32768, 2048
HELD, WHILE_WRITING = 14, 50  # bytes a token


@contextmanager
def nothing_away(store, server, database):
    yield nullcontext


@contextmanager
def store_away(store, server, database):
    away = store.rename(store.with_name("away"))
    yield lambda: pytest.raises(errors.StoreUnreachable)
    away.rename(store)


@contextmanager
def database_away(store, server, database):
    with psycopg.connect(server.url(), autocommit=True) as admin:
        admin.execute(f"ALTER DATABASE {database} ALLOW_CONNECTIONS false")
        admin.execute("SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE datname = %s", [database])
        yield lambda: pytest.raises(errors.DatabaseUnreachable)
        admin.execute(f"ALTER DATABASE {database} ALLOW_CONNECTIONS true")


class Meter(logging.Handler):
    """Notes the memory in use whenever the client says that it is about to wait and try again."""

    def __init__(self):
        super().__init__()
        self.held, self.peak = [], 0

    def emit(self, record=None):
        held, self.peak = (size / (CALLS * BUDGET) for size in tracemalloc.get_traced_memory())
        self.held.append(held)


@contextmanager
def metering():
    """With the cycle collector off, as many trainers have it."""
    logger, meter = logging.getLogger("prefix_ledger"), Meter()
    logger.addHandler(meter)
    gc.disable()
    tracemalloc.start()
    try:
        yield meter
    finally:
        tracemalloc.stop()
        gc.enable()
        logger.removeHandler(meter)


@pytest.mark.parametrize("first", ["flush", "seal"])
@pytest.mark.parametrize("outage", [nothing_away, store_away, database_away])
def test_bytes_a_token(url, tmp_path, postgres_server, database, outage, first):
    ids, logprobs = list(range(STEP)), [-0.5] * STEP
    with Ledger.connect(url, retry=Retry(timeout=0.1), poll_seconds=3600) as ledger:
        ledger.start_or_restore("job", ["w"], tmp_path / "store").admit([f"r{n}" for n in range(CALLS)], "w")
        shard = ledger.join("job", "w", flush_seconds=3600, flush_tokens=BUDGET + 1)
        calls = shard.calls([CallRequest(each, "c", [1], max_tokens=BUDGET) for each in shard.rollouts()])
        writes = {"flush": shard.flush, "seal": lambda: shard.seal(dict.fromkeys(calls, "length"))}
        with outage(tmp_path / "store", postgres_server, database) as pushed_back, metering() as meter:
            for call in calls * (BUDGET // STEP):
                call.append(ids, logprobs)
            with pytest.raises(errors.OverBudget):
                calls[0].append([1], [0.0])
            for write in (first, first, "seal"):
                with pushed_back():
                    writes[write]()
                meter.emit()
        assert 12 <= min(meter.held) <= max(meter.held) <= HELD
        assert meter.peak <= WHILE_WRITING
        assert [result.ids for result in writes["seal"]()] == [ids * (BUDGET // STEP)] * CALLS
