"""What every trainer's plug-in does beside training: naming its run and making a save durable."""

from __future__ import annotations

import re
from pathlib import Path

from prefix_ledger.integrations.digests import digest
from prefix_ledger.runtime import syncing


def run_name_for(output_dir: str, fallback: str) -> str:
    """Two jobs that both write to a folder called `out` must not fence each other."""
    folder = Path(output_dir).resolve()
    readable = re.sub(r"[^A-Za-z0-9._-]+", "-", folder.name).lstrip("._-")[:100] or fallback
    return f"{readable}-{digest(str(folder))[:8]}"


def sync_folder(folder: Path) -> None:
    sync(*folder.rglob("*"), folder, folder.parent)


def sync(*paths: Path) -> None:
    for path in paths:
        syncing.sync(path)
