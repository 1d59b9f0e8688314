"""What a drill measured, and whether that is a pass."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Results = list[dict[str, Any]]

_EXACT = ("id", "sample", "token_ids", "text", "finish_reason")
LOGPROB_TOLERANCE = 1e-3  # a resumed call reads its prefix in one pass, which rounds differently


@dataclass
class Kill:
    """`tokens_saved` is what the ledger held of the running calls, and `tokens_recovered` what it handed back."""

    target: str  # "job", or a shard's name
    calls_interrupted: int
    tokens_saved: int
    tokens_recovered: int | None = None
    engines_paused: bool = False  # they had run up to the drill's limit, so a flush may have caught up with them


@dataclass
class DrillReport:
    """A figure is None where the drill did not come far enough to measure it."""

    run: str
    reference_run: str
    model: str
    logprob_tolerance: float
    passed: bool = False
    failures: list[str] = field(default_factory=list)
    store: str | None = None
    kills: list[Kill] = field(default_factory=list)
    results: int | None = None
    tokens: int | None = None
    outputs_identical: bool | None = None
    largest_logprob_difference: float | None = None
    tokens_recovered: int | None = None
    tokens_generated_again: int | None = None
    tokens_without_prefixes: int | None = None
    keys_collected: int | None = None
    keys_collected_during_job: int | None = None
    keys_leaked: int | None = None
    objects_leaked: int | None = None
    seconds: float = 0.0

    def compare(self, expected: Results, actual: Results) -> None:
        pairs = list(zip(expected, actual, strict=False))
        differing = [
            (number, name)
            for number, (one, other) in enumerate(pairs, 1)
            if (name := next((name for name in _EXACT if one[name] != other[name]), None))
        ]
        gaps = (
            abs(first - second)
            for one, other in pairs
            if one["token_ids"] == other["token_ids"]
            for first, second in zip(one["logprobs"], other["logprobs"], strict=True)
        )
        gap = self.largest_logprob_difference = max(gaps, default=0.0)
        faults = []
        if len(expected) != len(actual):
            faults.append(f"the killed job gave {len(actual):,} results, and the unbroken one {len(expected):,}")
        if differing:
            number, name = differing[0]
            faults.append(f"{len(differing):,} results differ from the unbroken job's, first line {number} in {name}")
        if gap > self.logprob_tolerance:
            faults.append(f"log-probabilities differ by up to {gap:.3g}, more than {self.logprob_tolerance:g}")
        self.outputs_identical = not faults
        self.failures += faults

    def note_recovery(self, generated: int, tokens: int, calls_restarted: int) -> None:
        """`generated` is what the engines produced in all lives, and `tokens` what the results have."""
        self.tokens_recovered = sum(kill.tokens_recovered or 0 for kill in self.kills)
        self.tokens_generated_again = generated - tokens
        self.tokens_without_prefixes = self.tokens_generated_again + self.tokens_recovered
        for number, kill in enumerate(self.kills, 1):
            if (recovered := kill.tokens_recovered or 0) < kill.tokens_saved:
                self.failures.append(f"kill {number} left {kill.tokens_saved:,} tokens saved; {recovered:,} came back")
        if calls_restarted:
            self.failures.append(f"{calls_restarted:,} calls started again from the prompt, although they had a prefix")
        if generated < tokens:
            self.failures.append(f"the results have {tokens:,} tokens, but the engines produced only {generated:,}")
        if not self.tokens_recovered:
            self.failures.append("no token was recovered, so the drill has shown nothing")

    def note_leaks(self, keys: int, objects: int) -> None:
        self.keys_leaked, self.objects_leaked = keys, objects
        if keys or objects:
            self.failures.append(f"the collector left {keys:,} keys in the ledger and {objects:,} objects in the store")


def read_results(path: Path) -> Results:
    with path.open("rb") as file:
        return [json.loads(line) for line in file]
