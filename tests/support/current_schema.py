"""`python -m tests.support.current_schema` writes migrations/schema.sql, from a database that it has just migrated."""

import re
import subprocess
import tempfile
from pathlib import Path

from prefix_ledger.postgres import schema
from prefix_ledger.postgres.embedded.server import Server
from tests.support.processes import ROOT

FILE = ROOT / "migrations/schema.sql"
_HEADING = """\
-- The current schema, without its grants. `make schema` writes this file from the migrations, whose comments say why
-- each thing is as it is. It is for reading: only `prefix-ledger migrate` makes a database that the package accepts.

SET check_function_bodies = false;

"""
# pg_dump's own settings, its guard for psql, and its heading above each object.
_NOISE = re.compile(r"^(SET \w+ = .*;|SELECT pg_catalog\.set_config.*|\\(un)?restrict .*)\n|^--\n(-- .*\n)+--\n", re.M)


def dump(server, url):
    command = [server.programs() / "pg_dump", "--schema-only", "--no-owner", "--no-privileges", url]
    text = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return re.sub(r"\n{3,}", "\n\n", _NOISE.sub("", text[text.index("CREATE SCHEMA") :])).strip() + "\n"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder), settings={"fsync": "off"})
        try:
            server.start()
            schema.migrate(server.url())
            FILE.write_text(_HEADING + dump(server, server.url()))
        finally:
            server.kill()
