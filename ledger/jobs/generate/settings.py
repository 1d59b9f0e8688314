"""What a `generate` job is asked to do, and which of that may never change once it has started."""

from __future__ import annotations

import hashlib
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefix_ledger.errors import UsageError

_LARGEST = 2**53
_MOST_SHARDS = 4096


@dataclass(frozen=True)
class Job:
    prompts: Path
    out: Path
    model: str
    run: str | None = None
    store: str | None = None
    endpoint: str | None = None
    server: str | None = None
    shards: int = 1
    concurrency: int | None = None
    samples: int = 1
    max_tokens: int = 256
    temperature: float = 1.0
    seed: int = 0
    checkpoint_every: float = 5.0

    def __post_init__(self) -> None:
        limits = {
            "--shards": (self.shards, 1, _MOST_SHARDS),
            "--concurrency": (1 if self.concurrency is None else self.concurrency, 1, _LARGEST),
            "--samples": (self.samples, 1, _LARGEST),
            "--max-tokens": (self.max_tokens, 1, _LARGEST),
            "--seed": (self.seed, -_LARGEST, _LARGEST),
        }
        for flag, (value, least, most) in limits.items():
            if not least <= value <= most:
                raise UsageError(f"{flag} must be from {least:,} to {most:,}, not {value}")
        if not 0 <= self.temperature < math.inf:
            raise UsageError(f"--temperature must be 0 or more, and finite, not {self.temperature}")
        if not self.checkpoint_every > 0:
            raise UsageError(f"--checkpoint-every must be more than 0 seconds, not {self.checkpoint_every}")
        if self.run is not None and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}", self.run):
            raise UsageError("--run takes 1 to 128 of A-Z a-z 0-9 . _ -, the first a letter or digit")

    @property
    def shard_names(self) -> list[str]:
        return [f"shard-{number}" for number in range(self.shards)]

    @property
    def name_from_out(self) -> str:
        path = Path(os.path.realpath(self.out))
        words = "-".join(re.findall(r"[A-Za-z0-9_]+", path.stem))[:64].lstrip("_-") or "generate"
        return f"{words}-{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}"

    def rollout(self, place: int) -> str:
        """The name of the rollout whose result has this place in OUT."""
        prompt, sample = divmod(place, self.samples)
        return f"p{prompt}.s{sample}"

    def place(self, rollout: str) -> int:
        prompt, sample = rollout.removeprefix("p").split(".s")
        return int(prompt) * self.samples + int(sample)

    def terms(self, model_identity: str, prompts: int, prompts_digest: str) -> dict[str, Any]:
        """All that decides the results. It is the run's `meta`."""
        return {
            "job": "generate",
            "model": model_identity,
            "prompts": prompts,
            "prompts_sha256": prompts_digest,
            "samples": self.samples,
            "max_tokens": self.max_tokens,
            "temperature": self.temperature,
            "seed": self.seed,
        }


def require_same_settings(run: str, before: Mapping[str, Any] | None, now: Mapping[str, Any]) -> None:
    if before is None or before.get("job") != now["job"]:
        raise UsageError(f"run {run} exists, and `generate` did not start it. Choose another --run")
    changes = [
        f"--{name.replace('_', '-')} was {before.get(name)} and is {now[name]}"
        for name in ("model", "samples", "max_tokens", "temperature", "seed")
        if before.get(name) != now[name]
    ]
    if before.get("prompts") != now["prompts"]:
        changes.append(f"the prompts have changed (there were {before.get('prompts')}, and are {now['prompts']})")
    elif before.get("prompts_sha256") != now["prompts_sha256"]:
        changes.append("the prompts have changed (in their text, ids or order)")
    if changes:
        raise UsageError(
            f"run {run} cannot continue: {'; '.join(changes)}. Nothing was changed. "
            "Run it as it was started, or start a new job with another -o and --run"
        )
