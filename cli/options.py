"""Options and arguments that several commands share."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

Url = Annotated[
    str | None,
    typer.Option("--url", help="The database. Default: PREFIX_LEDGER_URL, else the embedded server."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
RunName = Annotated[str, typer.Argument(metavar="RUN", help="The run's name.", show_default=False)]
Endpoint = Annotated[str | None, typer.Option(metavar="URL", help="A vLLM, SGLang or llama.cpp server.")]
ServerKind = Annotated[str | None, typer.Option(help="vllm, sglang or llamacpp. Default: ask the endpoint.")]
ServerWait = Annotated[float, typer.Option(metavar="SECONDS", help="How long to wait for a server that restarts.")]
Store = Annotated[str | None, typer.Option(help="A folder or URL. Default: in PREFIX_LEDGER_HOME.")]
RunOrFile = Annotated[
    str | None, typer.Argument(metavar="[RUN]", help="The run's name; optional with --file.", show_default=False)
]
ExportFile = Annotated[
    Path | None, typer.Option("--file", metavar="FILE", help="Read this export, and contact no database.")
]
Output = Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.", show_default=False)]
