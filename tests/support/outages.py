"""Taking the real database or store away from a job, and giving it back."""

import sys
from contextlib import contextmanager

import psycopg
import pytest

from prefix_ledger.client import protection

PATIENCE = 2.0
# For another process, code that cuts the waits of an outage to that.
IMPATIENCE = f"""
from prefix_ledger import Retry
from prefix_ledger.client import protection
protection.Retry, protection._SECONDS_BETWEEN_LOOKS = lambda timeout=0: Retry({PATIENCE}), 0.05
"""
IMPATIENT_PROGRAM = (sys.executable, "-c", f"{IMPATIENCE}from prefix_ledger.cli.main import main; main()")


@contextmanager
def database_away(server, name):
    with psycopg.connect(server.url("postgres"), autocommit=True) as admin:
        admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        admin.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s", [name])
        try:
            yield
        finally:
            admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")


@contextmanager
def store_away(store):
    unmounted = store.rename(store.with_name("unmounted"))
    try:
        yield
    finally:
        unmounted.rename(store)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(protection, "PATIENCE_SECONDS", PATIENCE)
    monkeypatch.setattr(protection, "_SECONDS_BETWEEN_LOOKS", 0.05)


@pytest.fixture(params=["database", "store"])
def outage(request, impatient, postgres_server, database, tmp_path):
    """Gives a block in which one of the two is away. The store must be `store` in the test's folder."""
    if request.param == "database":
        return lambda: database_away(postgres_server, database)
    return lambda: store_away(tmp_path / "store")
