"""Protocol commands of the size that the Python client sends."""

from __future__ import annotations

import hashlib
import itertools
import secrets
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from prefix_ledger.client.worker.operations.flush import CALLS_A_PART
from prefix_ledger.core.commands import Answer, Command
from prefix_ledger.core.digests import fragment_digest
from prefix_ledger.postgres.database import Database
from prefix_ledger.postgres.queries.runs import get_run
from prefix_ledger.postgres.write.flush import Cuts, Flush
from prefix_ledger.postgres.write.journal import Journal
from prefix_ledger.stores.pack import PackKind, Writer
from prefix_ledger.stores.registry import open_store, store_url
from prefix_ledger.stores.run_folder import RunFolder

TOKENS = 256


def accepted(answers: Sequence[Answer]) -> Sequence[Answer]:
    """A refusal is quicker than the real work, and must never be timed as if it were."""
    if refusal := next((answer for answer in answers if not answer["ok"]), None):
        raise RuntimeError(f"the ledger refused a benchmark's command: {refusal}")
    return answers


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


class Traffic:
    """A run of one shard. Its payloads are a byte each, in real packs, since only their keys matter here."""

    def __init__(self, url: str, run: str, store: Path, *, redo: bool = False) -> None:
        self.database = Database(url)
        self._journal = Journal(self.database)
        self.run, self.launch, self.attempt, self.call = run, 1, 1, "turn-0"
        self.seconds = 0.0  # spent in the ledger, and not in making commands
        self.rollouts: list[str] = []
        self._ends: dict[str, int] = {}
        self._ids = (f"{prefix}.{n:08x}" for prefix in [secrets.token_urlsafe(9)] for n in itertools.count())
        self._prompts = itertools.count()
        self.send(
            [{"op": "start", "run": run, "shards": ["w0"], "store": store_url(store), "redo": redo}, self._join()]
        )
        self._folder = RunFolder(open_store(store, run))
        self._folder.claim(get_run(self.database, run).uid, may_mark=True, must_hold_data=False)

    def close(self) -> None:
        self._journal.close()
        self.database.close()

    def send(self, commands: Sequence[Command | Flush]) -> Sequence[Answer]:
        started = time.perf_counter()
        answers = self._journal.apply(commands)
        self.seconds += time.perf_counter() - started
        return accepted(answers)

    def command(self, op: str, **fields: Any) -> Command:
        return {"op": op, "run": self.run, "id": next(self._ids), "launch": self.launch, **fields}

    def _join(self) -> Command:
        return self.command("join", shard="w0")

    def _on_call(self, op: str, rollout: str, **fields: Any) -> Command:
        return self.command(op, rollout=rollout, attempt=self.attempt, incarnation=1, call=self.call, **fields)

    def _payloads(self, kind: PackKind, rollouts: Sequence[str]) -> list[tuple[str, int, dict[str, Any]]]:
        """For each rollout: where its prefix ended, and the fields of a payload that extends it."""
        keys = self._folder.write(kind, Writer(self.launch, "w0", 1), [b"x"] * len(rollouts))
        found = []
        for rollout, key in zip(rollouts, keys, strict=True):
            offset = self._ends[rollout]
            self._ends[rollout] += TOKENS
            fields = {"key": key, "digest": _digest(rollout, offset + TOKENS), "weight_version": 0, "bytes": 3124}
            found.append((rollout, offset, fields))
        return found

    def _prefix_digest(self, rollout: str, end: int) -> str | None:
        return _digest(rollout, end) if end else None

    def open_calls(self, count: int) -> None:
        """Admits new rollouts in place of the last ones, and begins a call in each."""
        self.rollouts = [f"pass0.prompt{n // 8}.{n % 8}" for n in itertools.islice(self._prompts, count)]
        self.attempt = 1
        self.send([self.command("admit", rollout=rollout, shard="w0") for rollout in self.rollouts])
        self.begin("turn-0")

    def _terms(self, rollout: str) -> dict[str, Any]:
        return {"admission": _digest(rollout), "prompt_tokens": 512}

    def begin(self, call: str) -> None:
        self.call, self._ends = call, dict.fromkeys(self.rollouts, 0)
        self.send([self._on_call("begin", each, **self._terms(each), max_tokens=10**9) for each in self.rollouts])

    def cuts(self, rollouts: Sequence[str] | None = None) -> list[Command]:
        return [
            self._on_call("cut", rollout, offset=offset, tokens=TOKENS, **fields)
            for rollout, offset, fields in self._payloads("chunk", self.rollouts if rollouts is None else rollouts)
        ]

    def flush(self, cuts: list[Command] | None = None) -> list[Command]:
        """Sends cuts as a shard does, by default one for every call, and gives them."""
        cuts = cuts or self.cuts()
        for start in range(0, len(cuts), CALLS_A_PART):
            part = cuts[start : start + CALLS_A_PART]
            pack, _, member = part[0]["key"].rpartition("#")
            columns = Cuts._make([cut[name] for cut in part] for name in Cuts._fields)
            flush = Flush(self.run, self.launch, 1, pack, int(member), columns, next(self._ids).replace(".", "-"))
            accepted(flush.answers(self.send([flush])[0]))
        return cuts

    def seal(self) -> None:
        self.send(
            [
                self._on_call(
                    "seal",
                    rollout,
                    tokens=offset + TOKENS,
                    finish_reason="stop",
                    prefix_tokens=offset,
                    prefix_digest=self._prefix_digest(rollout, offset),
                    **fields,
                )
                for rollout, offset, fields in self._payloads("terminal", self.rollouts)
            ]
        )
        self._ends = {}

    def seal_with(self, rows: Sequence[tuple[bytes, str]], tokens: int) -> None:
        """Seals each call, which has no prefix, with a real terminal row and its digest."""
        keys = self._folder.write("terminal", Writer(self.launch, "w0", 1), [data for data, _ in rows])
        same = {"finish_reason": "stop", "prefix_tokens": 0, "prefix_digest": None, "weight_version": 0}
        self.send(
            [
                self._on_call("seal", rollout, key=key, digest=digest, tokens=tokens, bytes=len(data), **same)
                for rollout, key, (data, digest) in zip(self.rollouts, keys, rows, strict=True)
            ]
        )
        self._ends = {}

    def retire(self) -> None:
        self.send([self.command("retire", rollout=rollout, outcome="trained") for rollout in self.rollouts])
        self._ends = {}

    def checkpoint(self) -> None:
        [opened] = self.send([self.command("prepare", weight_version=0)])
        calls = [
            {
                "rollout": name,
                "call": self.call,
                "attempt": self.attempt,
                "tokens": end,
                "digest": self._prefix_digest(name, end),
            }
            for name, end in self._ends.items()
        ]
        fragment = self.command("fragment", checkpoint=opened["checkpoint"], shard="w0", incarnation=1, calls=calls)
        self.send([{**fragment, "digest": fragment_digest(fragment)}])
        self.send([self.command("commit", checkpoint=opened["checkpoint"])])

    def relaunch(self, *, forward: bool = False) -> float:
        """Gives the seconds that the `restore` alone took."""
        before = self.seconds
        self.send([{"op": "restore", "run": self.run, "forward": forward}])
        seconds = self.seconds - before
        self.launch, self.attempt = self.launch + 1, self.attempt + 1
        self.send([self._join()])
        return seconds

    def restore(self) -> None:
        """Restores the head, which must have the calls as they are now, and consumes them."""
        self.relaunch()
        self.send([self._on_call("consume", each, **self._terms(each), weight_version=0) for each in self._ends])
