"""What each crash cost, counted as in the view `ledger.recoveries`.

The ledger learns of a crash from the restore or the rejoin that follows it.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass

from prefix_ledger.core.events import Event
from prefix_ledger.core.state import Rollout, RunState

LATEST = 500


@dataclass(slots=True)
class Recovery:
    position: int
    time: float
    launch: int
    shard: str | None  # that rejoined; None for a restore
    checkpoint: int | None = None
    lost: int = 0  # recorded tokens that a restore rolled back
    kept: int = 0  # tokens that survived
    recovered: int = 0  # those of them that a later attempt has consumed
    restarted: int = 0  # those that it has declined


class Recoveries:
    def __init__(self) -> None:
        self.latest: deque[Recovery] = deque(maxlen=LATEST)
        self.totals = Counter(count=0, recovered=0, lost=0)
        self._line: Counter[int] = Counter()  # tokens on the line of history that the run is on, by launch
        self._lines: dict[int, Counter[int]] = {}  # the same, for what each retained checkpoint would restore
        # By rollout and call: what a crash left, and the attempt that has consumed it, or 0.
        self._left: dict[str, dict[str, tuple[Recovery, int]]] = {}

    def before(self, event: Event, state: RunState) -> None:
        command = event.command
        if event.type in ("cut", "seal"):
            tokens = command["tokens"] - command.get("prefix_tokens", 0)
            self._line[state.launch] += tokens
            if state.open is not None and state.awaits_capture(state.rollouts[command["rollout"]]):
                self._lines[state.open][state.launch] += tokens

    def after(self, event: Event, state: RunState, time: float) -> None:
        command, answer = event.command, event.answer
        match event.type:
            case "consume" | "begin" if command["call"] in self._left.get(command["rollout"], ()):
                self._take_over(event, self._left[command["rollout"]])
            case "supersede" | "retire" if not command.get("carry"):
                self._left.pop(command["rollout"], None)
            case "prepare":
                self._lines = {n: line for n, line in self._lines.items() if state.checkpoints[n].retained}
                self._lines[answer["checkpoint"]] = self._line.copy()
            case "restore":
                before, self._line = self._line, self._lines.get(answer["checkpoint"], Counter()).copy()
                self._left.clear()
                lost = (before - self._line).total()
                recovery = Recovery(event.position, time, state.launch, None, answer["checkpoint"], lost)
                self._add(recovery, state.rollouts.values())
            case "join" if answer["incarnation"] > 1:
                shard = command["shard"]
                self._add(Recovery(event.position, time, state.launch, shard), state.homes[shard].values())

    def _add(self, recovery: Recovery, rollouts: Iterable[Rollout]) -> None:
        for rollout in rollouts:
            self._left[rollout.rollout] = {name: (recovery, 0) for name, call in rollout.calls.items() if call.keys}
            recovery.kept += sum(call.tokens for call in rollout.calls.values())
        self.latest.append(recovery)
        self.totals.update(count=1, lost=recovery.lost)

    def _take_over(self, event: Event, left: dict[str, tuple[Recovery, int]]) -> None:
        call, attempt = event.command["call"], event.command["attempt"]
        recovery, consumed = left.pop(call)
        if consumed not in (0, attempt):
            return
        if event.type == "consume":
            recovered = event.answer["tokens"]
            left[call] = (recovery, attempt)
        else:
            declined = event.answer.get("declined_tokens", 0)
            recovery.restarted += declined
            recovered = -declined if consumed else 0
        recovery.recovered += recovered
        self.totals["recovered"] += recovered
