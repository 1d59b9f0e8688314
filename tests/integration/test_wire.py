"""What the write path assumes of psycopg, libpq and whatever stands between them and the server."""

from contextlib import closing

import psycopg
import pytest

from prefix_ledger.core import errors
from prefix_ledger.postgres.connections import connect
from prefix_ledger.postgres.transaction import Transaction
from prefix_ledger.postgres.wire import Wire
from tests.support.commands import Commands, accepted
from tests.support.journals import journal_on

c = Commands()


def test_a_cursor_need_not_be_an_iterator_as_it_is_not_in_psycopg_3_2(url, monkeypatch):
    monkeypatch.delattr(psycopg.Cursor, "__next__", raising=False)
    with closing(Wire(connect(url))) as wire:
        assert Transaction(wire).run([("SELECT 1", {})]) == [[(1,)]]


@pytest.mark.parametrize("change", ["RENAME keep TO kept", "ALTER keep SET DEFAULT 1"])
def test_a_writer_that_meets_a_newer_schema_says_so_whatever_has_changed(url, sql, change):
    with journal_on(url) as journal:
        accepted(journal, c.start())
        sql.execute(f"ALTER TABLE ledger_state.runs {change}")
        sql.execute("UPDATE ledger_state.alembic_version SET version_num = '9999'")
        for _ in ("with the statements prepared", "on a new connection"):
            with pytest.raises(errors.SchemaMismatch, match="Upgrade prefix-ledger"):
                journal.apply([c.join()])
