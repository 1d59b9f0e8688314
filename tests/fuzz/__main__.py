"""python -m tests.fuzz payload|pack|export [libFuzzer's options, such as -max_total_time=60 -seed=1]

A finding is saved in the working folder as `crash-…`. Give that file in place of the options to run it again.
"""

import importlib
import os
import sys
import tempfile
from pathlib import Path

import atheris

TARGETS = ("payload", "pack", "export")


def main():
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(__doc__)
    name, *options = sys.argv[1:]
    with atheris.instrument_imports(["prefix_ledger"]):
        target = importlib.import_module(f"tests.fuzz.{name}")
    folder = Path(tempfile.mkdtemp(prefix="prefix-ledger-fuzz-"))  # It stays: libFuzzer exits without unwinding.
    corpus = folder / "corpus"
    corpus.mkdir()
    for number, seed in enumerate(target.SEEDS):
        (corpus / str(number)).write_bytes(seed)
    if not any(map(os.path.exists, options)):
        options.append(str(corpus))
    limits = [
        "-rss_limit_mb=1024",
        "-timeout=120",
        "-print_final_stats=1",
        "-len_control=0",
        f"-max_len={target.LONGEST}",
    ]
    atheris.Setup([sys.argv[0], *limits, *options], lambda data: target.check(data, folder))
    atheris.Fuzz()


main()
