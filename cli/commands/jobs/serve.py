"""`prefix-ledger serve`: an OpenAI-compatible gateway whose answers survive any kill."""

from __future__ import annotations

import logging
from enum import StrEnum
from functools import partial
from typing import Annotated

import typer

from prefix_ledger.cli.options import Url
from prefix_ledger.cli.output import note
from prefix_ledger.core.durations import seconds_in
from prefix_ledger.core.errors import UsageError

app = typer.Typer()

_PORT = 8100


class Replay(StrEnum):
    unfinished = "unfinished"
    all = "all"
    undelivered = "undelivered"


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"prefix-ledger: {record.getMessage()}")


def _rollouts(url: str | None, start: str) -> list[tuple[str, str]]:
    from prefix_ledger.postgres.database import Database

    query = "SELECT run, rollout FROM ledger.rollouts WHERE starts_with(rollout, :start)"
    with Database(url) as database:
        return [(run, rollout) for run, rollout in database.rows(query, {"start": start})]


@app.command(context_settings={"allow_interspersed_args": False})
def serve(
    run: Annotated[str, typer.Option(metavar="NAME", help="The run that keeps the answers.")],
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="A program to run, with OPENAI_BASE_URL set.")
    ] = None,
    endpoint: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="An inference server. Repeat it for several.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Or, in this process: a hub name, a folder, or `synthetic`.")
    ] = None,
    store: Annotated[str | None, typer.Option(help="A folder or URL. Default: in PREFIX_LEDGER_HOME.")] = None,
    host: Annotated[str, typer.Option(help="Other than loopback, it needs PREFIX_LEDGER_SERVE_TOKEN.")] = "127.0.0.1",
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help=f"Default: {_PORT}, or any with a COMMAND.")
    ] = None,
    shard: Annotated[
        str, typer.Option(metavar="NAME", help="This gateway's name, where a run has several.")
    ] = "gateway",
    replay: Annotated[
        Replay, typer.Option(help="Which saved answers a restart gives again. `all` suits a program that starts over.")
    ] = Replay.unfinished,
    fresh: Annotated[bool, typer.Option("--fresh", help="Discard every saved answer first.")] = False,
    reopen: Annotated[
        bool, typer.Option("--reopen", help="Keep the saved answers although the command last exited with 0.")
    ] = False,
    keep_for: Annotated[
        str | None, typer.Option(metavar="TIME", help="Without a trainer, how long answers stay. Default: 7d.")
    ] = None,
    server_wait: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long to wait for a server that is away.")
    ] = 600,
    max_requests: Annotated[int, typer.Option(min=1, help="Choices at once. More get HTTP 429.")] = 8192,
    required: Annotated[
        bool, typer.Option("--required", help="Stop if the database or the store goes away, and do not serve on.")
    ] = False,
    url: Url = None,
) -> None:
    """Make an OpenAI or Anthropic client crash-safe. After a kill, it gets its saved answers, even in mid-call."""
    from prefix_ledger.runtime.extras import require

    if bool(endpoint) == bool(model):
        raise UsageError("Give either --endpoint, for an inference server, or --model, for an engine in this process.")
    kept_seconds = None if keep_for is None else seconds_in("--keep-for", keep_for)
    if not server_wait >= 0 or kept_seconds == 0:
        raise UsageError("--server-wait must be 0 or more seconds, and --keep-for more than 0.")
    if fresh and reopen:
        raise UsageError("--fresh discards the saved answers and --reopen keeps them, so give only one.")
    require("serve", "aiohttp", "orjson", "psutil", "starlette", "uvicorn", "uvloop", by="serve")
    from prefix_ledger.gateway import program
    from prefix_ledger.gateway.settings import Settings
    from prefix_ledger.postgres.embedded import home

    settings = Settings(
        run=run,
        endpoints=endpoint or [],
        model=model,
        command=command or [],
        url=url,
        store=store,
        shard=shard,
        host=host,
        port=(0 if command else _PORT) if port is None else port,
        replay=replay.value,
        fresh=fresh,
        reopen=reopen,
        keep_for=kept_seconds,
        server_wait=server_wait,
        max_requests=max_requests,
        required=required,
        home=home(),
    )
    logging.getLogger("prefix_ledger").addHandler(_Notes(logging.WARNING))
    raise typer.Exit(program.serve(settings, lambda text: note(f"prefix-ledger: {text}"), partial(_rollouts, url)))
