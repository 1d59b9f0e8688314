"""What the write path assumes of psycopg, libpq and whatever stands between them and the server."""

from contextlib import closing

import psycopg

from prefix_ledger.postgres.connections import connect
from prefix_ledger.postgres.transaction import Transaction
from prefix_ledger.postgres.wire import Wire
from tests.support.commands import Commands

c = Commands()


def test_a_cursor_need_not_be_an_iterator_as_it_is_not_in_psycopg_3_2(url, monkeypatch):
    monkeypatch.delattr(psycopg.Cursor, "__next__", raising=False)
    with closing(Wire(connect(url))) as wire:
        assert Transaction(wire).run([("SELECT 1", {})]) == [[(1,)]]
