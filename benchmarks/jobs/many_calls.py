"""`rollouts -o` on a run, and again once that is five times as large: the time for a call, and the peak memory."""

from __future__ import annotations

import json
import os
import random
from array import array
from contextlib import closing

from benchmarks.harness import Bench, measure_command, report_growth
from benchmarks.traffic import Traffic
from prefix_ledger.stores.payload import Payload, PromptPart, Span, TokenDigest, encode_payload

_CALLS_VARIABLE = "BENCHMARK_CALLS"
_CALLS_A_ROLLOUT = 4
_ROLLOUTS_AT_ONCE = 1000
_TOKENS = 32  # of each prompt, and of each answer


def _terminal_row(chance: random.Random) -> tuple[bytes, str]:
    prompt, ids = (array("I", chance.choices(range(150_000), k=_TOKENS)) for _ in range(2))
    logprobs = array("d", (-chance.random() for _ in ids))
    digest = TokenDigest(prompt)
    digest.update(ids)
    payload = Payload(0, ids, logprobs, [Span(0, _TOKENS, 0)], {}, PromptPart(None, None, 0, prompt))
    return encode_payload(payload), digest.hexdigest()


def _add_calls(traffic: Traffic, calls: int) -> None:
    """They are written as commands and not generated, which would take several times as long as reading them."""
    rows = [_terminal_row(random.Random(seed)) for seed in range(_ROLLOUTS_AT_ONCE)]
    for left in range(calls // _CALLS_A_ROLLOUT, 0, -_ROLLOUTS_AT_ONCE):
        traffic.open_calls(min(left, _ROLLOUTS_AT_ONCE))
        for turn in range(_CALLS_A_ROLLOUT):
            if turn:
                traffic.begin(f"turn-{turn}")
            traffic.seal_with(rows[:left], _TOKENS)
        traffic.retire()


def _export(bench: Bench, traffic: Traffic, calls: int) -> tuple[float, float]:
    arguments = ["rollouts", traffic.run, "-o", f"{bench.new_name()}.parquet", "--json"]
    seconds, memory, said = measure_command(arguments, traffic.database.url, bench.folder / "stores")
    if (json.loads(said)["rows"], json.loads(said)["checksum_only"]) != (calls, 0):
        raise SystemExit("The file does not have a verified row for every call.")
    return seconds / calls, memory


def run(bench: Bench) -> None:
    few = int(os.environ.get(_CALLS_VARIABLE) or bench.size(100_000, 20)) // 5 // _CALLS_A_ROLLOUT * _CALLS_A_ROLLOUT
    with bench.database() as url, closing(Traffic(url, bench.new_name(), bench.new_folder())) as traffic:
        _add_calls(traffic, few)
        small = _export(bench, traffic, few)
        _add_calls(traffic, 4 * few)
        large = _export(bench, traffic, 5 * few)
    report_growth("call", f"`rollouts -o`, {5 * few:,} calls against {few:,}", small, large)
