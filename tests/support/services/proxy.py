"""A loopback TCP proxy in front of the tests' PostgreSQL, which can cut or stall a connection at a chosen moment."""

import socket
import threading
from contextlib import suppress


class Proxy:
    """`on_send(data)` and `on_receive(data)` see what the client sends and would receive, before it is passed on.

    They may block, to stall the connection, or raise `Cut`, to end it.
    """

    class Cut(ConnectionError):
        """Ends the connection once `last_words` have been passed on."""

        def __init__(self, last_words=b""):
            self.last_words = last_words

    def __init__(self, port):
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self.port = self._listener.getsockname()[1]
        self.on_send = self.on_receive = lambda data: None

    def url(self, tcp_url):
        return tcp_url.replace(f":{self._target[1]}/", f":{self.port}/") + "?sslmode=disable&gssencmode=disable"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exception):
        for each in (self._listener, *self._sockets):
            _shut(each)
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(self._target)
                self._sockets += [client, server]
                for route in ((client, server, "on_send"), (server, client, "on_receive")):
                    route[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=route, daemon=True).start()

    def _pump(self, source, sink, hook):
        with suppress(OSError):
            try:
                while data := source.recv(65536):
                    getattr(self, hook)(data)
                    sink.sendall(data)
            except self.Cut as cut:
                _shut(source)
                sink.sendall(cut.last_words)
                sink.shutdown(socket.SHUT_WR)  # a full close could reset the connection before they are read
                return
        _shut(source)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)


def _shut(each):
    with suppress(OSError):
        each.shutdown(socket.SHUT_RDWR)
