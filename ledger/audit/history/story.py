"""One rollout through its attempts and launches, and the life of each of its keys."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime

from prefix_ledger.audit.history.source import Event
from prefix_ledger.core.once_format import result_name
from prefix_ledger.core.state import Capture, Key, RunState
from prefix_ledger.core.text import counted

_CAN_TOUCH_ANY_ROLLOUT = frozenset({"restore", "finish", "prepare", "commit", "abort", "release"})
_OF_A_RESULT = {"begin": "computed", "seal": "stored", "consume": "read from the store"}


@dataclass(slots=True)
class Step:
    position: int
    at: datetime
    launch: int
    attempt: int | None
    type: str
    call: str | None
    what: str
    abandoned: bool = False


@dataclass(slots=True)
class Phase:
    """From this position on, a key is in this state, for this reason."""

    position: int
    at: datetime
    state: str
    held_by_call: bool
    checkpoints: list[int]
    ground: str | None
    in_redo_log: bool = False


@dataclass(slots=True)
class Life:
    key: str
    kind: str
    call: str | None
    start: int
    end: int
    bytes: int | None
    phases: list[Phase] = field(default_factory=list)


def _describe(event: Event) -> str:
    command, answer = event.command, event.answer
    result = result_name(command.get("call"))
    match event.type:
        case "refused":
            return f"{command['op']}: {answer['code']}: {answer['message']}"
        case "begin" if result is not None and "restart" in command:
            return f"the result {result!r} is computed again: {command['restart']}"
        case "begin" | "seal" | "consume" if result is not None:
            return f"the result {result!r} is {_OF_A_RESULT[event.type]}"
        case "admit":
            return f"on shard {command['shard']}"
        case "begin" if "restart" in command:
            return f"restarted, declining {counted(answer.get('declined_tokens', 0), 'token')}: {command['restart']}"
        case "begin":
            return f"{counted(command['prompt_tokens'], 'prompt token')}, a budget of {command['max_tokens']}"
        case "cut":
            return f"tokens {command['offset']} to {answer['tokens']}, weights {command['weight_version']}"
        case "consume":
            return f"{answer['state']} with {counted(answer['tokens'], 'token')}"
        case "seal":
            return f"{counted(command['tokens'], 'token')}, {command['finish_reason']}"
        case "supersede":
            carry = "with carry" if command["carry"] else "without carry"
            return f"{carry}: {command['reason']}" if "reason" in command else carry
        case "withdraw":
            return "its calls are forgotten, and its name is free again"
        case "complete":
            calls = sum(result_name(call) is None for call in command["calls"])
            results = len(command["calls"]) - calls
            return counted(calls, "call") + (f" and {counted(results, 'result')}" if results else "")
    return str(command.get("outcome", ""))


class Story:
    """Sees each event that may concern the rollout, just after it is applied."""

    def __init__(self, rollout: str) -> None:
        self.rollout = rollout
        self.steps: list[Step] = []
        self.lives: dict[str, Life] = {}
        self.cuts: dict[int, tuple[int, int, int]] = {}  # by position: from which token, to which, and the weights
        self.shard: str | None = None  # while it is live
        self._attempt: int | None = None
        self._uncondemned: list[Life] = []
        # The steps that can be undone form a tree. `_tip` ends the branch that the run is on, and `_saved` the branch
        # that each retained checkpoint would bring back.
        self._parents: dict[int, int | None] = {}
        self._tip: int | None = None
        self._saved: dict[int, int | None] = {}
        self._captured_by: int | None = None
        self._seen = 0  # the position of the last event that it saw

    @property
    def is_at_rest(self) -> bool:
        """Once it is not live and nothing protects its keys, only a restore or its own events can change the story."""
        return self.shard is None and all(life.phases[-1].state != "protected" for life in self._uncondemned)

    def catch_up(self, prepared: Mapping[int, int]) -> None:
        """Takes the positions of the retained checkpoints. Those that it missed at rest saved it as it is now."""
        self._saved.update((number, self._tip) for number, position in prepared.items() if position > self._seen)

    def see(self, event: Event, state: RunState) -> None:
        self._seen = event.position
        live = state.rollouts.get(self.rollout)
        attempt = None if live is None else live.attempt
        if not event.answer["ok"]:
            self._note(event, _describe(event), event.command.get("attempt"))
            return
        capture = state.captures.get(self.rollout, {}).get(state.open or 0)
        if capture is not None and capture.checkpoint != self._captured_by:
            self._see_capture(event, capture)
        if "rollout" in event.command:
            self._advance(event, _describe(event), attempt or self._attempt)
        else:
            self._see_on_run(event, state, attempt, None if live is None else live.shard)
        self._attempt, self.shard = attempt, None if live is None else live.shard
        self._see_keys(event, state)

    def _see_capture(self, event: Event, capture: Capture) -> None:
        self._captured_by = number = capture.checkpoint
        if capture.at == event.position:
            self._advance(event, f"by checkpoint {number}", self._attempt, "capture")
            self._saved[number] = self._tip
        else:
            self._note(event, f"by checkpoint {number}, without its calls: they are newer", self._attempt, "capture")
            self._saved[number] = next(index for index in self._branch() if self.steps[index].type == "admit")

    def _see_on_run(self, event: Event, state: RunState, attempt: int | None, shard: str | None) -> None:
        match event.type:
            case "prepare":
                self._saved = {n: tip for n, tip in self._saved.items() if state.checkpoints[n].retained}
                self._saved[event.answer["checkpoint"]] = self._tip
            case "restore":
                number, before = event.answer["checkpoint"], self._tip
                if event.answer.get("forward"):
                    origin = "forward" if self._attempt is not None else "forward, out of the redo log"
                else:
                    self._tip = self._saved.get(number)
                    origin = "from scratch" if number is None else f"from checkpoint {number}"
                if attempt is not None:
                    tokens = sum(call.tokens for call in state.rollouts[self.rollout].calls.values())
                    self._advance(event, f"{origin}, with {counted(tokens, 'token')}", attempt)
                elif self._tip != before:
                    self._note(event, f"{origin}, without this rollout", None)
            case "end_redo" if lost := event.answer["forgotten"].get(self.rollout):
                what = f"forgets {counted(len(lost), 'call')} from after weights {event.command['weight_version']}"
                self._advance(
                    event, f"{what}: {event.command['reason']}" if "reason" in event.command else what, attempt
                )
            case "finish" if self._attempt is not None:
                self._advance(event, "the run ends", self._attempt)
            case "join" if attempt != self._attempt:
                self._advance(
                    event, f"shard {shard} starts again, as incarnation {event.answer['incarnation']}", attempt
                )
            case "reshard" if shard != self.shard:
                self._advance(event, f"moved from shard {self.shard} to {shard}", attempt)

    def _note(self, event: Event, what: str, attempt: int | None, kind: str | None = None) -> None:
        call = event.command.get("call")
        self.steps.append(Step(event.position, event.at, event.launch, attempt, kind or event.type, call, what))

    def _advance(self, event: Event, what: str, attempt: int | None, kind: str | None = None) -> None:
        self._parents[len(self.steps)], self._tip = self._tip, len(self.steps)
        self._note(event, what, attempt, kind)

    def _see_keys(self, event: Event, state: RunState) -> None:
        if event.type in ("cut", "seal"):
            key = state.keys[event.command["key"]]
            life = Life(key.key, key.kind, key.call, event.command.get("offset", 0), key.tokens, key.bytes)
            self.lives[key.key] = life
            self._uncondemned.append(life)
        if event.type == "cut":
            self.cuts[event.position] = (life.start, life.end, key.weight_version)
            _enter(life, event, state, key)
            return
        self._uncondemned = [life for life in self._uncondemned if life.key in state.keys]
        for life in self._uncondemned:
            _enter(life, event, state, state.keys[life.key])

    def see_collection(self, event: Event, keys: list[str]) -> None:
        standing = "condemned" if event.type == "condemn" else "deleted"
        moved = [self.lives[key] for key in keys if self.lives[key].phases[-1].state not in (standing, "deleted")]
        for life in moved:
            life.phases.append(Phase(event.position, event.at, standing, False, [], life.phases[-1].ground))
        if moved:
            self._note(event, f"{len(moved)} of its keys", None)

    def _branch(self) -> Iterator[int]:
        """Gives the steps that no rollback has undone, from the latest back to the rollout's first admission."""
        index = self._tip
        while index is not None:
            yield index
            index = self._parents[index]

    def mark_abandoned(self) -> None:
        """Marks each step that a restore has undone, as things stand now."""
        standing = set(self._branch())
        for index in self._parents:
            self.steps[index].abandoned = index not in standing


def _enter(life: Life, event: Event, state: RunState, key: Key) -> None:
    by_call, checkpoints, in_redo = key.died is None, sorted(state.checkpoints_holding(key)), state.in_redo_log(key)
    last = life.phases[-1] if life.phases else None
    if last is None or (last.held_by_call, last.checkpoints, last.in_redo_log) != (by_call, checkpoints, in_redo):
        standing = "protected" if state.is_protected(key) else "collectable"
        life.phases.append(Phase(event.position, event.at, standing, by_call, checkpoints, key.ground, in_redo))


class Stories:
    """Hands each event to the stories that it may concern."""

    def __init__(self, rollouts: Iterable[str]) -> None:
        self.by_rollout = {rollout: Story(rollout) for rollout in rollouts}
        self._by_key: dict[str, Story] = {}
        # Only these see each checkpoint, or the work would grow with the rollouts times the checkpoints.
        self._awake: set[Story] = set()
        self._prepared: dict[int, int] = {}  # the position of each retained checkpoint

    def see(self, event: Event, state: RunState) -> None:
        command = event.command
        if "rollout" in command:
            if story := self.by_rollout.get(command["rollout"]):
                self._show(story, event, state)
                if event.type in ("cut", "seal"):
                    self._by_key[command["key"]] = story
        elif event.type in ("condemn", "deleted"):
            named: dict[Story, list[str]] = {}
            for key in event.answer["condemned"] if event.type == "condemn" else command["keys"]:
                if key in self._by_key:
                    named.setdefault(self._by_key[key], []).append(key)
            for story, keys in named.items():
                story.see_collection(event, keys)
        elif event.answer["ok"]:
            for story in list(self.by_rollout.values() if event.type == "restore" else self._awake):
                at_home = story.shard is not None and command.get("shard", story.shard) == story.shard
                if at_home or (story.steps and event.type in _CAN_TOUCH_ANY_ROLLOUT):
                    self._show(story, event, state)
            if event.type == "prepare":
                self._prepared = {n: at for n, at in self._prepared.items() if state.checkpoints[n].retained}
                self._prepared[event.answer["checkpoint"]] = event.position

    def _show(self, story: Story, event: Event, state: RunState) -> None:
        if story not in self._awake:
            story.catch_up(self._prepared)
        story.see(event, state)
        (self._awake.discard if story.is_at_rest else self._awake.add)(story)

    def finished(self) -> list[Story]:
        for story in self.by_rollout.values():
            story.mark_abandoned()
        return list(self.by_rollout.values())
