"""A loopback proxy that decides after how many tokens a real server's stream breaks or stalls."""

import json
import threading
from collections import deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

_TURNS = ("/v1/chat/completions", "/v1/responses", "/v1/messages")


def _of_the_plugin(headers):
    return {name: value for name, value in headers.items() if name.lower() == "x-prefix-ledger-protocol"}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def forward(self):
        valve, body = self.server.valve, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path in _TURNS and valve.topic in body:
            valve.turns.append((self.path, body.decode()))
            if len(valve.turns) == valve.holds_turn:
                valve.released.wait()
                return
        if valve.hides_plugin:
            del self.headers["X-Prefix-Ledger-Protocol"]
        request = self.command, valve.target + self.path + "-missing" * (valve.hides_plugin and "ledger" in self.path)
        options = {"content": body, "headers": {"Content-Type": "application/json", **_of_the_plugin(self.headers)}}
        with suppress(httpx.TransportError, ConnectionError), valve.client.stream(*request, **options) as reply:
            self.send_response(reply.status_code)
            self.send_header("Content-Type", reply.headers.get("Content-Type", ""))
            for name, value in _of_the_plugin(reply.headers).items():
                self.send_header(name, value)
            self.end_headers()
            if "event-stream" in reply.headers.get("Content-Type", ""):
                self._stream(valve, reply)
            else:
                self.wfile.write(reply.read())

    do_GET = do_POST = forward

    def _stream(self, valve, reply):
        what, limit = valve.cuts.popleft() if valve.cuts else (None, None)
        count = 0
        for line in reply.iter_lines():
            event = json.loads(line[6:]) if line.startswith("data: {") else {}
            new = len(event.get("ids", ())) + sum(len(each.get("token_ids") or ()) for each in event.get("choices", ()))
            if what and new and count + new > limit:
                released = valve.released
                valve.stopped_at.append(count)
                if what == "stall":
                    released.wait()
                return
            count, valve.tokens = count + new, valve.tokens + new
            self.wfile.write(line.encode() + b"\n")


class Valve:
    """Each stream takes one of `cuts`, if any is left: ("break" or "stall", after at most how many tokens).

    A busy server merges tokens into one event, so `stopped_at` says where each really stopped. A stalled stream breaks
    once `released` is set. `tokens` counts those that were let through. `turns` has the route and body of each turn
    of a conversation that mentions `topic`, and the one numbered `holds_turn`, from 1, never reaches the server.
    With `hides_plugin`, vLLM looks as if it lacked our plug-in.
    """

    def __init__(self, target):
        self.target, self.cuts, self.stopped_at, self.tokens = target, deque(), [], 0
        self.turns, self.topic, self.holds_turn, self.hides_plugin = [], b"", None, False
        self.released, self.client = threading.Event(), httpx.Client(timeout=600)
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.valve, self.url = self, f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self._http.shutdown()
        self._http.server_close()
        self.client.close()
