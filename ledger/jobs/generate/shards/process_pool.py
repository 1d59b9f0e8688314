"""Shards as child processes of this one. Each reads work from its standard input, and exits when that closes."""

from __future__ import annotations

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO

from prefix_ledger.jobs.generate.shards.pool import Ended, News, Orders, ShardPool, Work
from prefix_ledger.runtime.threads import all_waiting

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def python_module(name: str) -> list[str]:
    """-P, so that a file in the user's working folder cannot stand in for a module."""
    return [sys.executable, "-P", "-m", name]


def exit_described(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with {status}"


class ProcessPool(ShardPool):
    def __init__(self, url: str | None = None) -> None:
        self._environment = {**os.environ, **({"PREFIX_LEDGER_URL": url} if url else {})}
        self._news: queue.SimpleQueue[tuple[str, News]] = queue.SimpleQueue()
        self._children: dict[str, _Child] = {}

    def start(self, orders: Orders) -> None:
        self._children[orders.shard] = _Child(orders, self._environment, self._news)

    def send(self, shard: str, work: Work) -> None:
        self._children[shard].outbox.put(work)

    def news(self, timeout: float) -> list[tuple[str, News]]:
        return all_waiting(self._news, timeout)

    def kill(self, shard: str) -> None:
        self._children[shard].process.kill()

    def close(self) -> None:
        for child in self._children.values():
            child.process.kill()
        for child in self._children.values():
            child.process.wait()


class _Child:
    """A thread for each pipe, so that a frozen shard blocks nothing."""

    def __init__(self, orders: Orders, environment: dict[str, str], news: queue.SimpleQueue[tuple[str, News]]) -> None:
        self._shard, self._news = orders.shard, news
        self.outbox: queue.SimpleQueue[Orders | Work | None] = queue.SimpleQueue()
        self.outbox.put(orders)
        # The child inherits this mask, so a Ctrl-C cannot reach it before it is ready for one.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            command = [*python_module("prefix_ledger.jobs.generate.shards.shard_process"), orders.run, orders.shard]
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for target, pipe in ((self._write, self.process.stdin), (self._read, self.process.stdout)):
            threading.Thread(target=target, args=[pipe], name=f"prefix-ledger-{self._shard}", daemon=True).start()

    def _write(self, pipe: IO[bytes]) -> None:
        with suppress(OSError), pipe:
            for message in iter(self.outbox.get, None):
                pickle.dump(message, pipe)
                pipe.flush()

    def _read(self, pipe: IO[bytes]) -> None:
        last_words = None
        with suppress(Exception), pipe:  # a message that a kill has torn can raise nearly anything
            while not isinstance(said := pickle.load(pipe), Ended):
                self._news.put((self._shard, said))
            last_words = said
        self.outbox.put(None)
        status = self.process.wait()
        self._news.put((self._shard, last_words or Ended(exit_described(status))))
