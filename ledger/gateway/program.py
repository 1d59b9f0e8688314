"""The gateway's process: its socket, its collector, its signals, and the command that it runs."""

from __future__ import annotations

import asyncio
import ipaddress
import os
import resource
import signal
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from typing import Any

import uvicorn
import uvloop

from prefix_ledger import AsyncLedger, errors
from prefix_ledger.engines.servers.address import secret_from
from prefix_ledger.gateway.app import App
from prefix_ledger.gateway.backends.base import Backend
from prefix_ledger.gateway.backends.local import LocalEngine
from prefix_ledger.gateway.backends.servers import Servers
from prefix_ledger.gateway.metrics import Metrics
from prefix_ledger.gateway.service import Service, Settings
from prefix_ledger.gc import Collector, collect
from prefix_ledger.gc.background import watching

_TOKEN_VARIABLE = "PREFIX_LEDGER_SERVE_TOKEN"
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_COLLECT_SECONDS = 10.0
_FILES = 2**16  # each stream takes two sockets, and the usual limit is 1,024

Note = Callable[[str], None]


def serve(settings: Settings, note: Note) -> int:
    """Gives the exit status."""
    token = secret_from(_TOKEN_VARIABLE)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(_FILES, hard % 2**63)), hard))
    # First, so that a second gateway on the same port fences no healthy one.
    with _listen(settings.host, settings.port, token) as listener:
        return uvloop.run(_serve(settings, listener, token, note))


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


async def _serve(settings: Settings, listener: socket.socket, token: str, note: Note) -> int:
    metrics = Metrics()
    async with AsyncExitStack() as stack:
        backend: Backend
        backend = (
            LocalEngine(settings.model)
            if settings.model
            else Servers(settings.endpoints, settings.server_wait, metrics)
        )
        stack.push_async_callback(backend.close)
        service = Service(
            settings, await stack.enter_async_context(await AsyncLedger.connect(settings.url)), backend, metrics
        )
        found = await service.start()
        address = _base_url(listener)
        with Collector(settings.url) as collector, watching(collector, settings.run, _COLLECT_SECONDS):
            async with _listening(service, listener, token):
                note(
                    f"Serving run {settings.run} at {address}" + (f", with {found:,} saved answers." if found else ".")
                )
                status, is_finished = await _until_over(service, address, token)
        reused, generated = (metrics.value("tokens", source=source) for source in ("reused", "generated"))
        note(f"{generated:,} tokens were generated, and {reused:,} came from the ledger.")
        if is_finished:
            await service.finish()
            await asyncio.to_thread(collect, settings.url, settings.run)
        return status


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
    server = _HttpServer(uvicorn.Config(App(service, token), log_config=None, access_log=False, **patience, **plain))
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await service.close()
        await serving


async def _until_over(service: Service, address: str, token: str) -> tuple[int, bool]:
    """The exit status, and whether the command has done all its work."""
    command = service.settings.command
    working = asyncio.create_task(_run(command, address, token) if command else _wait_for_stop())
    looking = asyncio.create_task(service.look_after())
    await asyncio.wait([working, looking], return_when=asyncio.FIRST_COMPLETED)
    first, other = (working, looking) if working.done() else (looking, working)
    other.cancel()
    await asyncio.wait([other])
    first.result()
    return working.result()


async def _wait_for_stop() -> tuple[int, bool]:
    stopped = asyncio.Event()
    for number in _STOPS:
        _on_signal(number, lambda _: stopped.set())
    await stopped.wait()
    return 0, False


def _on_signal(number: int, handler: Callable[[int], None]) -> None:
    if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
        asyncio.get_running_loop().add_signal_handler(number, handler, number)


async def _run(command: list[str], address: str, token: str) -> tuple[int, bool]:
    # OpenAI's clients refuse to start without a key.
    environment = {"OPENAI_API_KEY": "none", **os.environ, "OPENAI_BASE_URL": address}
    environment |= {"OPENAI_API_KEY": token} if token else {}
    try:
        process = await asyncio.create_subprocess_exec(*command, env=environment)
    except OSError as error:
        raise errors.UsageError(f"Cannot run {command[0]!r}: {error.strerror}.") from None
    was_stopped = False

    def pass_on(number: int) -> None:
        nonlocal was_stopped
        was_stopped |= number in _STOPS
        # A terminal sends these two to the command as well, and a second Ctrl-C often means "stop at once".
        if not (number in (signal.SIGINT, signal.SIGQUIT) and _is_in_the_foreground()):
            with suppress(ProcessLookupError):
                process.send_signal(number)

    for number in (*_STOPS, signal.SIGUSR1, signal.SIGUSR2):
        _on_signal(number, pass_on)
    try:
        status = await process.wait()
    finally:
        if process.returncode is None:
            process.terminate()
    # A program that is told to stop often exits with 0, though its work is not done.
    return (128 - status if status < 0 else status), status == 0 and not was_stopped


def _is_in_the_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
