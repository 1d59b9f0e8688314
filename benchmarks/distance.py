"""Puts a server further away: a proxy, in a process of its own, that adds to the time of every round trip."""

from __future__ import annotations

import asyncio
import multiprocessing
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from psycopg.conninfo import make_conninfo

from prefix_ledger.postgres.urls import parameters_of


class _End(asyncio.Protocol):
    """Passes on what it receives to its `other` end, `seconds` later."""

    other: _End

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.transport: asyncio.Future[asyncio.Transport] = asyncio.Future()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.transport.set_result(transport)

    def data_received(self, data: bytes) -> None:
        self._later(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._later(None)

    def _later(self, data: bytes | None) -> None:
        def deliver() -> None:
            transport = self.other.transport.result()
            transport.close() if data is None else transport.write(data)

        asyncio.get_running_loop().call_later(self._seconds, deliver)


async def _serve(listener: socket.socket, host: str, port: int, seconds: float) -> None:
    loop = asyncio.get_running_loop()
    listener.setblocking(False)
    while True:
        client, _ = await loop.sock_accept(listener)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        near, far = _End(seconds), _End(0)
        near.other, far.other = far, near
        if host.startswith("/"):
            await loop.create_unix_connection(lambda end=far: end, f"{host}/.s.PGSQL.{port}")  # type: ignore[misc]
        else:
            await loop.create_connection(lambda end=far: end, host, port)  # type: ignore[misc]
        await loop.connect_accepted_socket(lambda end=near: end, client)  # type: ignore[misc]


def _run(listener: socket.socket, host: str, port: int, seconds: float) -> None:
    asyncio.run(_serve(listener, host, port, seconds))


@contextmanager
def at_a_distance(url: str, milliseconds: float) -> Iterator[str]:
    """Gives a URL for the same database."""
    place = parameters_of(url)
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        arguments = listener, place["host"], int(place["port"]), milliseconds / 1000
        proxy = multiprocessing.get_context("spawn").Process(target=_run, args=arguments, daemon=True)
        proxy.start()
        try:
            yield make_conninfo(url, host="127.0.0.1", port=listener.getsockname()[1], sslmode="disable")
        finally:
            proxy.kill()
            proxy.join()
