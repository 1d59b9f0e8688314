"""A small database, store and export, as a release left them.

Each folder here is kept for ever. When a format changes, add one: python -m tests.compatibility.stored NEW_FOLDER
"""

import gzip
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np

from prefix_ledger import Ledger
from prefix_ledger.audit.admin.export import export
from prefix_ledger.audit.history.source import LedgerHistory
from prefix_ledger.gc import collect
from prefix_ledger.postgres import schema
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.embedded.server import Server

RUN, STORE = "stored", "file:///prefixes"
PROMPT, SAMPLING = [11, 12, 13], {"temperature": 0.7, "stop_token_ids": [2]}


@contextmanager
def store_in(folder):
    """The ledger records the store's URL for good, so that URL is made to mean this folder."""
    with patch("prefix_ledger.stores.directory.file_path", lambda url: str(folder)):
        yield


def ask(rollout, name, prompt, weight_version):
    return rollout.call(name, prompt, SAMPLING, max_tokens=16, weight_version=weight_version)


def _live(ledger):
    """Leaves a complete rollout of two turns, a prefix, a shard's state, a revived key and a deleted one."""
    run = ledger.start_or_restore(RUN, ["w0"], STORE, meta={"model": "toy"})
    run.admit({"done": {"answer": 4}, "cut 问题": None, "dropped": None}, "w0")
    shard = ledger.join(RUN, "w0")
    done, cut, dropped = shard.rollouts()
    for name, prompt, ids in (("t0", PROMPT, [21, 2]), ("t1", [*PROMPT, 21, 2, 14], [22, 2])):
        call = ask(done, name, prompt, 1)
        call.append(ids, [-0.5, -0.25], arrays={"experts": np.int16([[1, 2], [3, 4]])})
        call.seal("stop", stop_reason=2, reasoning_tokens=1)
    done.complete({"reward": 0.5})
    ask(dropped, "t0", PROMPT, 1).seal("content_filter")
    run.retire("dropped", "dropped")
    call = ask(cut, "t0", PROMPT, 1)
    call.append([31], [-1.0])
    call.append([32], [-2.0], weight_version=2)
    checkpoint = run.prepare(2, label="step-2", meta={"path": "weights/2"})
    shard.contribute(checkpoint, state=b"tool state")
    checkpoint.commit()
    call.seal("unknown")
    ledger.start_or_restore(RUN, ["w0"])
    ledger.apply([{"op": "finish", "run": RUN, "launch": 1}])


def _make(target):
    with (
        tempfile.TemporaryDirectory() as folder,
        store_in(target / "store"),
        patch("socket.gethostname", lambda: "host"),
    ):
        server = Server(Path(folder))
        server.start()
        try:
            schema.migrate(url := server.url())
            with Ledger.connect(url) as ledger, Database(url) as database:
                _live(ledger)
                collect(url)
                export(LedgerHistory(database, RUN), target / "export.jsonl")
            command = [server.programs() / "pg_dump", "--no-owner", "--no-privileges", "--inserts", url]
            dump = subprocess.run(command, capture_output=True, check=True).stdout
        finally:
            server.stop()
    for_any_client = re.sub(rb"(?m)^(\\(un)?restrict|-- Dumped) .*\n", b"", dump)
    (target / "database.sql.gz").write_bytes(gzip.compress(for_any_client, mtime=0))


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    _make(Path(sys.argv[1]).absolute())
