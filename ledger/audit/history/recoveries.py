"""What each crash cost and what was reused, counted as in the view `ledger.recoveries`.

The ledger learns of a crash from the restore or the rejoin that follows it.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass

from prefix_ledger.audit.history.reuse import KeptRollout, Piece, seconds_generating
from prefix_ledger.audit.job_notes import drift_in, why_rolled_back
from prefix_ledger.core.events import Event
from prefix_ledger.core.state import Call, Rollout, RunState

LATEST = 500  # the crashes that a report has, and also its launches, checkpoints and holds


@dataclass(slots=True)
class RedoEnd:
    position: int
    weight_version: int
    reason: str | None


@dataclass(slots=True)
class Recovery:
    position: int
    time: float
    launch: int
    shard: str | None  # that rejoined; None for a restore
    checkpoint: int | None = None
    forward: bool = False
    lost: int = 0  # recorded tokens that a restore rolled back
    kept: int = 0  # tokens that survived
    recovered: int = 0  # those of them that a later attempt has consumed
    restarted: int = 0  # those that it has declined
    # Of a restore only:
    reused: int = 0
    discarded: int = 0  # kept, and then restarted, superseded, left out of a trajectory or left by the redo
    rollouts_reused: int = 0
    since_save: int = 0  # tokens recorded between the checkpoint and the restore
    reused_since_save: int = 0
    seconds_saved: float = 0.0
    highest_drift: float | None = None
    redo_end: RedoEnd | None = None  # the first, if the launch went forward
    why_back: str | None = None  # why it rolled back


@dataclass(slots=True)
class Safe:
    """The saved tokens that a restart would find now."""

    live_tokens: int
    live_rollouts: int
    redo_tokens: int
    redo_rollouts: int
    lost_by_rollback: int  # to the head


@dataclass(slots=True)
class _Checkpointed:
    line: Counter[int]  # the tokens that restoring it would bring back, by launch
    before_prepare: int  # those of them that its own launch had recorded by its prepare
    left_out: int = 0  # tokens of rollouts that it captured without their calls


class Recoveries:
    """Sees each event before and after it is applied. Call `close_launch` after the last."""

    def __init__(self) -> None:
        self.latest: deque[Recovery] = deque(maxlen=LATEST)
        # `reused` counts a token once, however many restarts it outlives. `recovered` counts it at each.
        self.totals = Counter(count=0, saved=0, reused=0, recovered=0, lost=0)
        self._line: Counter[int] = Counter()  # tokens on the line of history that the run is on, by launch
        self._checkpointed: dict[int, _Checkpointed] = {}
        # By rollout and call: what a crash left, the attempt that has consumed it or 0, and its tokens.
        self._left: dict[str, dict[str, tuple[Recovery, int, list[Piece]]]] = {}
        self._pieces: dict[str, list[Piece]] = {}  # by key, until it is condemned
        self._generating_since: dict[tuple[str, str], float] = {}
        self._restore: Recovery | None = None
        self._saved_at = 0
        self._kept: dict[str, KeptRollout] = {}

    def before(self, event: Event, state: RunState, time: float) -> None:
        command = event.command
        match event.type:
            case "begin" | "consume":
                self._generating_since[command["rollout"], command["call"]] = time
            case "cut" | "seal":
                self._record(event, state, time)
            case "fragment":
                self._note_left_out(state, state.homes[command["shard"]].values())
            case "retire" | "withdraw":
                rollout = state.rollouts[command["rollout"]]
                self._note_left_out(state, [rollout])
                for call in rollout.calls:
                    self._generating_since.pop((rollout.rollout, call), None)

    def after(self, event: Event, state: RunState, time: float) -> None:
        command, answer = event.command, event.answer
        if answer["ok"] and self._restore and (kept := self._kept.get(command.get("rollout", ""))):
            self._restore.discarded += kept.see(command)
        if self._restore and (drift := drift_in(event.type, command)) is not None:
            self._restore.highest_drift = max(drift, self._restore.highest_drift or 0)
        match event.type:
            case "consume" | "begin" if command["call"] in self._left.get(command["rollout"], ()):
                self._take_over(event, self._left[command["rollout"]])
            case "supersede" | "retire" | "withdraw" if not command.get("carry"):
                self._left.pop(command["rollout"], None)
            case "end_redo" if self._restore and self._restore.forward:
                self._end_redo(event, self._restore)
            case "prepare":
                self._checkpointed = {n: c for n, c in self._checkpointed.items() if state.checkpoints[n].retained}
                self._checkpointed[answer["checkpoint"]] = _Checkpointed(self._line.copy(), self._line[state.launch])
            case "restore":
                self._open_launch(event, state, time)
            case "join" if answer["incarnation"] > 1:
                shard = command["shard"]
                self._add(Recovery(event.position, time, state.launch, shard), state.homes[shard].values())
            case "condemn":
                for key in answer["condemned"]:
                    self._pieces.pop(key, None)

    def close_launch(self) -> None:
        if restore := self._restore:
            by_rollout = [pieces for kept in self._kept.values() if (pieces := list(kept.reused()))]
            reused = [piece for pieces in by_rollout for piece in pieces]
            restore.rollouts_reused, restore.reused = len(by_rollout), sum(piece.tokens for piece in reused)
            restore.reused_since_save = sum(piece.tokens for piece in reused if piece.position > self._saved_at)
            restore.seconds_saved = seconds_generating(reused)
            self._count_use(reused, 1)

    def safe(self, state: RunState) -> Safe:
        live = [sum(call.tokens for call in rollout.calls.values()) for rollout in state.rollouts.values()]
        retired = (piece for key in filter(state.in_redo_log, state.keys.values()) for piece in self._pieces[key.key])
        head = self._checkpointed.get(state.head or 0) or _Checkpointed(Counter(), 0)
        redo_tokens = sum(piece.tokens for piece in retired)
        return Safe(sum(live), len(live), redo_tokens, len(state.redo_log()), self._lost_by_restoring(head))

    def _lost_by_restoring(self, saved: _Checkpointed) -> int:
        return (self._line - saved.line).total() + saved.left_out

    def _count_use(self, pieces: Iterable[Piece], change: int) -> None:
        for piece in pieces:
            was_reused = piece.uses > 0
            piece.uses += change
            self.totals["reused"] += piece.tokens * ((piece.uses > 0) - was_reused)

    def _end_redo(self, event: Event, restore: Recovery) -> None:
        if restore.redo_end is None:
            restore.redo_end = RedoEnd(event.position, event.command["weight_version"], event.command.get("reason"))
        for name, calls in event.answer["forgotten"].items():
            restore.discarded += self._kept[name].supersede(calls)
            for call in calls:
                self._left.get(name, {}).pop(call, None)

    def _pieces_of(self, call: Call) -> list[Piece]:
        return [piece for key in call.keys for piece in self._pieces[key.key]]

    def _record(self, event: Event, state: RunState, time: float) -> None:
        command = event.command
        rollout, call = state.rollouts[command["rollout"]], (command["rollout"], command["call"])
        tokens = command["tokens"] - command.get("prefix_tokens", 0)
        piece = Piece(event.position, tokens, self._generating_since.pop(call, time), time)
        if event.type == "cut":
            self._pieces[command["key"]], self._generating_since[call] = [piece], time
        else:
            self._pieces[command["key"]] = [*self._pieces_of(rollout.calls[command["call"]]), piece]
        self._line[state.launch] += tokens
        self.totals["saved"] += tokens
        if state.open is not None and state.awaits_capture(rollout):
            self._checkpointed[state.open].line[state.launch] += tokens

    def _note_left_out(self, state: RunState, rollouts: Iterable[Rollout]) -> None:
        if state.open is not None and state.forwarded_at:
            weights = state.checkpoints[state.open].weight_version
            for rollout in filter(state.awaits_capture, rollouts):
                if rollout.has_payload_newer_than(weights):
                    self._checkpointed[state.open].left_out += sum(call.tokens for call in rollout.calls.values())

    def _open_launch(self, event: Event, state: RunState, time: float) -> None:
        self.close_launch()
        number, before = event.answer["checkpoint"], self._line
        restore = Recovery(event.position, time, state.launch, None, number, bool(event.answer.get("forward")))
        saved = self._checkpointed.get(number) or _Checkpointed(Counter(), 0)
        if not restore.forward:
            restore.why_back = why_rolled_back(event.command.get("meta"))
            restore.lost, saved.left_out = self._lost_by_restoring(saved), 0
            self._line = saved.line.copy()
        checkpoint = state.checkpoints.get(number)
        first, self._saved_at = (checkpoint.launch, checkpoint.prepared) if checkpoint else (0, 0)
        restore.since_save = (
            sum(n for launch, n in (before | self._line).items() if launch >= first) - saved.before_prepare
        )
        self._restore, self._left, self._generating_since = restore, {}, {}
        self._kept = {
            name: KeptRollout({c: self._pieces_of(call) for c, call in each.calls.items()}, each.completed is not None)
            for name, each in state.rollouts.items()
        }
        self._add(restore, state.rollouts.values())

    def _add(self, recovery: Recovery, rollouts: Iterable[Rollout]) -> None:
        for rollout in rollouts:
            self._left[rollout.rollout] = {
                name: (recovery, 0, self._pieces_of(call)) for name, call in rollout.calls.items() if call.keys
            }
            if recovery.shard is None or rollout.completed is None:  # a shard's death does not touch a complete one
                recovery.kept += sum(call.tokens for call in rollout.calls.values())
        self.latest.append(recovery)
        self.totals.update(count=1, lost=recovery.lost)

    def _take_over(self, event: Event, left: dict[str, tuple[Recovery, int, list[Piece]]]) -> None:
        call, attempt = event.command["call"], event.command["attempt"]
        recovery, consumed, pieces = left.pop(call)
        if consumed not in (0, attempt):
            return
        if event.type == "consume":
            recovered = event.answer["tokens"]
            left[call] = (recovery, attempt, pieces)
        else:
            declined = event.answer.get("declined_tokens", 0)
            recovery.restarted += declined
            recovered = -declined if consumed else 0
        recovery.recovered += recovered
        self.totals["recovered"] += recovered
        if recovery.shard is not None and recovered:
            self._count_use(pieces, 1 if recovered > 0 else -1)
