"""The handles, results and errors of the stored run, as a release pickled them.

It uses only the public API. To add a format's, run this file with that release installed, its stored database restored
where libpq's variables point, and its folder as the argument.
"""

import pickle
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from prefix_ledger import AsyncLedger, Ledger, Retry, errors

URL = "application_name=pickled"  # which leaves the place to PGHOST, PGPORT, PGUSER and PGDATABASE


def _objects(ledger):
    run = ledger.attach("stored")
    [trajectory] = run.read("done")
    opened = run.prepare(3, label="step-3", meta={"path": "weights/3"})
    contribution = ledger.join("stored", "w0").contribute(opened)
    return {
        "ledger": ledger,
        "async ledger": AsyncLedger(ledger._link),
        "run": run,
        "committed": run.checkpoints()[0],
        "open": opened,
        "status": opened.status(),
        "contribution": contribution,
        "trajectory": trajectory,
        "result": trajectory.calls[1],
        "retry": Retry(timeout=7),
        "errors": [getattr(errors, name)(f"a {name}", {"rollout": "r"}) for name in errors.__all__],
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        store = shutil.copytree(folder / "store", Path(scratch, "store"))
        with patch("prefix_ledger.stores.directory.file_path", lambda url: str(store)), Ledger.connect(URL) as ledger:
            (folder / "objects.pickle").write_bytes(pickle.dumps(_objects(ledger)))
