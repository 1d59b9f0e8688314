"""A real PgBouncer in transaction mode."""

import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from psycopg import pq

from tests.support.processes import free_port, spawn, wait_until
from tests.support.tools import tool

SETTINGS = """
[databases]
* = host=127.0.0.1 port={server.port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = {folder}/users
pool_mode = transaction
max_client_conn = 900
default_pool_size = {connections}
server_round_robin = 1
"""


@contextmanager
def pgbouncer(server, database, connections=2):
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:  # unlike pytest's, one that another user can be given
        Path(folder, "users").write_text(f'"{server.user}" "{server.password}"\n')
        Path(folder, "ini").write_text(
            SETTINGS.format(server=server, port=port, folder=folder, connections=connections)
        )
        account = {}
        if os.geteuid() == 0:  # it refuses to run as root
            account = {"user": 65534, "group": 65534}
            os.chown(folder, 65534, 65534)
        with spawn(tool("pgbouncer"), Path(folder, "ini"), stderr=subprocess.DEVNULL, **account):
            url = server.tcp_url(database).replace(f":{server.port}/", f":{port}/")
            wait_until(lambda: pq.PGconn.ping(url.encode()) == pq.Ping.OK)
            yield url
