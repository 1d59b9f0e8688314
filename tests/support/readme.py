"""For running the README's loop as it is printed."""

import re

import psycopg

from tests.support.processes import ROOT, wait_until

LOOP = re.search(
    r"```python\n(from prefix_ledger import open_job\n.*?)```", (ROOT / "README.md").read_text(), re.DOTALL
)[1]


def wait_for_a_flush(url, tokens):
    with psycopg.connect(url, autocommit=True) as sql:
        query = "SELECT FROM ledger.calls WHERE state = 'running' AND tokens = %s"
        wait_until(lambda: sql.execute(query, [tokens]).rowcount)
