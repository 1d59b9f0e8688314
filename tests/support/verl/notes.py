"""How a test steers the processes of one launch, and hears what they did."""

import json
import os
from contextvars import ContextVar
from pathlib import Path

FOLDER = "VERL_TEST_LAUNCH"

# "row.session", within an agent loop.
sample = ContextVar("sample", default=None)


def path(name):
    """The ledger does not look into `environb`, and so takes none of this for a setting of the user's reward."""
    return Path(os.environb[FOLDER.encode()].decode()) / name


def plan():
    file = path("plan.json")
    return json.loads(file.read_text()) if file.exists() else {}


def note(kind, **fields):
    with open(path(f"{kind}.jsonl"), "ab", buffering=0) as file:
        file.write(json.dumps(fields).encode() + b"\n")


def read(folder, kind):
    file = Path(folder) / f"{kind}.jsonl"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []
