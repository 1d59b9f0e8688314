"""The gateway's process: its socket, its collector, and the order in which it starts and stops."""

from __future__ import annotations

import asyncio
import ipaddress
import os
import resource
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from typing import Any

import uvicorn
import uvloop

from prefix_ledger import AsyncLedger, errors
from prefix_ledger.engines.servers.endpoint import secret_from
from prefix_ledger.gateway import exits
from prefix_ledger.gateway.app import App
from prefix_ledger.gateway.backends.base import Backend
from prefix_ledger.gateway.backends.local import LocalEngine
from prefix_ledger.gateway.backends.servers import Servers
from prefix_ledger.gateway.command import STOPS, Command, on_signal
from prefix_ledger.gateway.environment import for_command
from prefix_ledger.gateway.metrics import Metrics
from prefix_ledger.gateway.notes import Note, Notes
from prefix_ledger.gateway.service import Service
from prefix_ledger.gateway.settings import Settings
from prefix_ledger.gc import collect
from prefix_ledger.gc.background import collecting

_TOKEN_VARIABLE = "PREFIX_LEDGER_SERVE_TOKEN"
_RUN_VARIABLE = "PREFIX_LEDGER_SERVE_RUN"  # by which a client's hook knows that it is under the gateway
_COLLECT_SECONDS = 10.0
_FILES = 2**16  # each stream takes two sockets, and the usual limit is 1,024

FindRollouts = Callable[[str], list[tuple[str, str]]]
"""Gives the run and the name of each live rollout in the ledger whose name starts so."""


def serve(settings: Settings, note: Note, find_rollouts: FindRollouts) -> int:
    """Gives the exit status."""
    token = secret_from(_TOKEN_VARIABLE)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(_FILES, hard % 2**63)), hard))
    # First, so that a second gateway on the same port fences no healthy one.
    with _listen(settings.host, settings.port, token) as listener:
        return uvloop.run(_serve(settings, listener, token, note, find_rollouts))


def _listen(host: str, port: int, token: str) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (token or ipaddress.ip_address(address[0]).is_loopback):
            raise errors.UsageError(
                f"To listen beyond this machine, set {_TOKEN_VARIABLE} to a secret for the clients."
            )
        return socket.create_server(address[:2], family=family, backlog=4096)
    except OSError as error:
        raise errors.UsageError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None


async def _serve(settings: Settings, listener: socket.socket, token: str, note: Note, find: FindRollouts) -> int:
    metrics = Metrics()
    async with AsyncExitStack() as stack:
        backend: Backend
        backend = (
            LocalEngine(settings.model)
            if settings.model
            else Servers(settings.endpoints, settings.server_wait, metrics)
        )
        stack.push_async_callback(backend.close)
        ledger = await stack.enter_async_context(await AsyncLedger.connect(settings.url))
        service = Service(settings, ledger, backend, metrics)
        await service.start()
        address = _base_url(listener)
        notes = Notes(service, address, note)
        with collecting(settings.url, settings.run, _COLLECT_SECONDS, last_pass=False):
            async with _listening(service, listener, token):
                notes.start()
                clearing = asyncio.create_task(_clear_expired_runs(ledger, settings.url, find, note))
                command = None
                if settings.command:
                    environment = for_command(os.environ, address, settings.endpoints, token)
                    command = Command(settings.command, environment | {_RUN_VARIABLE: settings.run})
                status = await _until_over(service, command, notes)
                closure = await service.note_exit(status) if command and not command.was_stopped else None
        notes.end(closure)
        await clearing
        return status


async def _clear_expired_runs(ledger: AsyncLedger, url: str | None, find: FindRollouts, note: Note) -> None:
    """A failure costs only space, and the next start tries again."""
    with suppress(errors.LedgerError):
        for run, marker in await asyncio.to_thread(find, exits.ENDED):
            with suppress(errors.LedgerError):
                if await exits.finish_if_expired(ledger, run, marker):
                    note(f"Deleting the answers of run {run}, whose --keep-for is over.")
                    await asyncio.to_thread(collect, url, run)


def _base_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


class _HttpServer(uvicorn.Server):
    def capture_signals(self) -> Any:
        return nullcontext()  # they are the command's


@asynccontextmanager
async def _listening(service: Service, listener: socket.socket, token: str) -> AsyncIterator[None]:
    # Longer than clients keep an idle connection, or one would be closed just as it is used.
    patience: dict[str, Any] = {"timeout_keep_alive": 600, "timeout_graceful_shutdown": 2, "backlog": 4096}
    plain: dict[str, Any] = {"lifespan": "off", "ws": "none", "proxy_headers": False, "server_header": False}
    app = App(service, token)
    server = _HttpServer(uvicorn.Config(app, log_config=None, access_log=False, **patience, **plain))
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await service.close()
        await serving
        await app.capture.close()


async def _until_over(service: Service, command: Command | None, notes: Notes) -> int:
    """Gives the exit status."""
    working = asyncio.create_task(command.run() if command else _wait_for_stop())
    looking = asyncio.create_task(service.look_after(lambda: command is not None and not command.was_stopped))
    tasks: list[asyncio.Task[Any]] = [working, looking, asyncio.create_task(notes.meanwhile())]
    done, others = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in others:
        task.cancel()
    await asyncio.wait(tasks)
    for task in done:
        task.result()
    return working.result()


async def _wait_for_stop() -> int:
    stopped = asyncio.Event()
    for number in STOPS:
        on_signal(number, lambda _: stopped.set())
    await stopped.wait()
    return 0
