"""python -m tests.fuzz payload|pack|export [libFuzzer's options, such as -max_total_time=60 -seed=1]

A finding is saved in the working folder as `crash-…`. Give that file in place of the options to run it again.
"""

import importlib
import os
import sys
import tempfile
from pathlib import Path

import atheris

INSTRUMENTED = {
    "payload": ["prefix_ledger.stores"],
    "pack": ["prefix_ledger.stores"],
    "export": ["prefix_ledger.audit", "prefix_ledger.core"],
}


def main():
    if len(sys.argv) < 2 or sys.argv[1] not in INSTRUMENTED:
        sys.exit(__doc__)
    name, *options = sys.argv[1:]
    # atheris chooses by top-level package, and instrumenting the rest would only slow the start.
    spared = [f"prefix_ledger.{each}" for each in ("postgres", "stores", "client", "cli", "audit", "core")]
    with atheris.instrument_imports(["prefix_ledger"], [each for each in spared if each not in INSTRUMENTED[name]]):
        target = importlib.import_module(f"tests.fuzz.{name}")
    folder = Path(tempfile.mkdtemp(prefix="prefix-ledger-fuzz-"))  # It stays: libFuzzer exits without unwinding.
    corpus = folder / "corpus"
    corpus.mkdir()
    for number, seed in enumerate(target.SEEDS):
        (corpus / str(number)).write_bytes(seed)
    if not any(map(os.path.exists, options)):
        options.append(str(corpus))
    limits = ["-rss_limit_mb=1024", "-timeout=120", "-print_final_stats=1", f"-max_len={target.LONGEST}"]
    atheris.Setup([sys.argv[0], *limits, *options], lambda data: target.check(data, folder))
    atheris.Fuzz()


main()
