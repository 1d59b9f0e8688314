"""What the commands that read a run's whole log share."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

RunOrFile = Annotated[
    str | None, typer.Argument(metavar="[RUN]", help="The run's name; optional with --file.", show_default=False)
]
ExportFile = Annotated[
    Path | None, typer.Option("--file", metavar="FILE", help="Read this export, and contact no database.")
]
Output = Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.", show_default=False)]
