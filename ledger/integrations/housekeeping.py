"""What every trainer's plug-in does beside training: naming its run, making a save durable, and collecting."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prefix_ledger.gc import Collector
from prefix_ledger.gc.background import watching
from prefix_ledger.integrations.digests import digest

_COLLECT_SECONDS = 5.0


def run_name_for(output_dir: str, fallback: str) -> str:
    """Two jobs that both write to a folder called `out` must not fence each other."""
    folder = Path(output_dir).resolve()
    readable = re.sub(r"[^A-Za-z0-9._-]+", "-", folder.name).lstrip("._-")[:100] or fallback
    return f"{readable}-{digest(str(folder))[:8]}"


def sync_folder(folder: Path) -> None:
    sync(*folder.rglob("*"), folder, folder.parent)


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def collecting(url: str | None, run: str) -> Iterator[None]:
    """Collects in the background, and once more after a block that ends well."""
    with Collector(url) as collector:
        with watching(collector, run, _COLLECT_SECONDS):
            yield
        collector.collect(run)
