"""What the write path assumes of psycopg, libpq and whatever stands between them and the server."""

import select
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psycopg
import pytest

from prefix_ledger.core import errors
from prefix_ledger.postgres.connections import connect
from prefix_ledger.postgres.write.messages import Messenger
from prefix_ledger.postgres.write.transaction import Transaction
from tests.support.commands import Commands, accepted
from tests.support.journals import journal_on

c = Commands()


def run_on(connection, statement):
    return Transaction(Messenger(connection), "run", 0).run([statement])


def test_a_cursor_need_not_be_an_iterator_as_it_is_not_in_psycopg_3_2(url, monkeypatch):
    monkeypatch.delattr(psycopg.Cursor, "__next__", raising=False)
    with connect(url) as connection:
        assert run_on(connection, ("SELECT 1", {})) == [[(1,)]]


@pytest.mark.parametrize("standard_strings", ["on", "off"])
def test_any_text_arrives_as_it_was_sent(url, sql, standard_strings):
    names = ["'", "\\", "\\'); SELECT 1 / 0; --", '"{a,b}"', "$$", "%s %(run)s %b", "NULL", "é😀"]
    with journal_on(f"{url}&options=-cstandard_conforming_strings%3D{standard_strings}") as journal:
        accepted(journal, c.start())
        for some in (names[:4], *([name] for name in names[4:])):
            accepted(journal, *(c.admit(name, id=name, meta={name: name}) for name in some))
    admitted = "SELECT rollout, id, data -> 'meta' FROM ledger.events WHERE type = 'admit' ORDER BY position"
    assert sql.execute(admitted).fetchall() == [(name, name, {name: name}) for name in names]


def test_a_connection_keeps_a_bounded_number_of_prepared_statements(url, monkeypatch):
    monkeypatch.setattr("prefix_ledger.postgres.write.messages._MOST_PREPARED", 3)
    with connect(url) as connection:
        transaction = Transaction(Messenger(connection), "run", 0)
        for number in [*range(10), *range(10)]:
            assert transaction.run([(f"SELECT {number}", {})]) == [[(number,)]]
        assert connection.execute("SELECT FROM pg_prepared_statements").rowcount <= 4


@pytest.mark.parametrize("change", ["RENAME keep TO kept", "ALTER keep SET DEFAULT 1"])
def test_a_writer_that_meets_a_newer_schema_says_so_whatever_has_changed(url, sql, change):
    with journal_on(url) as journal:
        accepted(journal, c.start())
        sql.execute(f"ALTER TABLE ledger_state.runs {change}")
        sql.execute("UPDATE ledger_state.alembic_version SET version_num = '9999'")
        for _ in ("with the statements prepared", "on a new connection"):
            with pytest.raises(errors.SchemaMismatch, match="Upgrade prefix-ledger"):
                journal.apply([c.join()])


def end_tls(listener, context, port):
    """As a load balancer would: it gathers what the server says, and sends that on in records of the full 16 KiB."""
    plain, _ = listener.accept()
    plain.recv(8)  # the request for TLS
    plain.sendall(b"S")
    client = context.wrap_socket(plain, server_side=True)
    with suppress(OSError), client, socket.create_connection(("127.0.0.1", port)) as server:
        while True:
            if client in select.select([client, server], [], [])[0]:
                if not (data := client.recv(65536)):
                    return
                server.sendall(data)
            data = b""
            while select.select([server], [], [], 0.02)[0] and (more := server.recv(65536)):
                data += more
            client.sendall(data)


def test_the_end_of_a_long_tls_record_is_not_waited_for_on_the_socket(postgres_server, tcp_url, tmp_path):
    pem = tmp_path / "proxy.pem"
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", tmp_path / "key"]
    subprocess.run(["openssl", "req", "-x509", *key, "-subj", "/CN=t", "-out", pem], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem, tmp_path / "key")
    statement = ("SELECT repeat('x', 6000) FROM generate_series(1, 5)", {})
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        threading.Thread(target=end_tls, args=(listener, context, postgres_server.port), daemon=True).start()
        url = tcp_url.replace(f":{postgres_server.port}/", f":{listener.getsockname()[1]}/")
        connection = connect(f"{url}?sslmode=require&gssencmode=disable&channel_binding=disable")
        with closing(connection), socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM) as raw:
            try:
                assert pool.submit(run_on, connection, statement).result(30) == [[("x" * 6000,)] * 5]
            finally:
                raw.shutdown(socket.SHUT_RDWR)  # or a failure would be a hang
                pool.shutdown()
