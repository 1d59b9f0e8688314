"""SIGSTOP at random moments, until one falls while the victim holds its run's lock."""

import os
import signal
import time

import psycopg

from prefix_ledger import Retry
from tests.support.jobs.steady_roles import RUN
from tests.support.journals import journal_on
from tests.support.processes import wait_until

_HOLDER = """
SELECT pid FROM pg_locks JOIN pg_stat_activity USING (pid)
WHERE locktype = 'advisory' AND granted AND datname = current_database() AND application_name = %s
  AND wait_event_type = 'Client'
"""


def seconds_lost_to_a_frozen_holder(job, name, pid, chance):
    """How long another writer waited. The victim wakes only after that one is through, to find its session ended."""
    with psycopg.connect(job.direct, autocommit=True) as sql, journal_on(job.direct, Retry(timeout=30)) as other:

        def try_once():
            time.sleep(chance.uniform(0, 0.02))
            os.kill(pid, signal.SIGSTOP)
            try:
                time.sleep(0.002)
                if (holder := sql.execute(_HOLDER, [name]).fetchone()) is None:
                    return None
                started = time.monotonic()
                assert other.apply([{"op": "condemn", "run": RUN, "keys": []}])[0]["ok"]
                waited = time.monotonic() - started
                if waited < 1:  # its COMMIT was already on the way
                    return None
                return None if sql.execute("SELECT FROM pg_stat_activity WHERE pid = %s", holder).rowcount else waited
            finally:
                os.kill(pid, signal.SIGCONT)

        return wait_until(try_once, timeout=240, interval=0)
