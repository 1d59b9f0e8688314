"""The protocol done the naive way, to compare the product with. It shares no code or idea with `core`.

A checkpoint is a deep copy, the redo log keeps whole rollouts, a key is protected if a search finds it, and no rule
knows of positions unless a command names one. It takes only commands of a valid shape.
"""

from copy import deepcopy
from types import SimpleNamespace as Record

from tests.support.commands import digest, signed


class Refused(Exception):
    """Any one of `codes` is a right answer."""

    def __init__(self, codes):
        self.codes = codes


def refuse(**applies):
    if codes := {code for code, it_does in applies.items() if it_does}:
        raise Refused(codes)


def payloads(call):
    return [call.terminal] if call.terminal else call.chunks


def end_of(call):
    return (payloads(call)[-1].end, payloads(call)[-1].digest) if payloads(call) else (0, None)


def keys_of(rollouts):
    return {each.key for rollout in rollouts.values() for each in payloads_of(rollout)}


def payloads_of(rollout):
    return [each for call in rollout.calls.values() for each in payloads(call)]


def running_calls(rollout):
    return {name: call for name, call in rollout.calls.items() if call.held and not call.terminal}


def _carry(rollout):
    rollout.attempt += 1
    rollout.calls = {name: call for name, call in rollout.calls.items() if payloads(call)}
    for call in rollout.calls.values():
        call.held = call.only_consumed = False


def _interrupt(rollout):
    if not rollout.complete:
        _carry(rollout)


class Oracle:
    """One run."""

    def __init__(self):
        self.launch, self.finished, self.keep, self.head = 0, False, None, None
        self.shards, self.incarnations = [], {}
        self.rollouts, self.retired = {}, set()
        self.redo, self.redo_log, self.came_forward = False, {}, set()
        self.came_back = {}  # by rollout, live or in the redo log: position, outcome and batch of the first retirement
        self.checkpoints = {}
        self.recorded, self.fates, self.holds = {}, {}, set()
        self.first_answers, self.event_types = {}, []

    def answer(self, sent):
        """The fields that an accepted command's answer must have, or the set of codes that may refuse it."""
        body = {name: value for name, value in sent.items() if value is not None or name == "keep"}
        body = {name: value for name, value in body.items() if value or name not in ("redo", "forward")}
        if not self.launch and body["op"] != "start":
            return {"unknown_run"}
        if body.get("id") in self.first_answers:
            first, answer = self.first_answers[body["id"]]
            return answer if first == body else {"id_conflict"}
        try:
            refuse(stale_launch="launch" in body and (self.finished or body["launch"] != self.launch))
            command = Record(**body) if body["op"] == "start" else _Command(body)
            answer = getattr(self, "_" + body["op"])(command) or {}
            self.event_types.append(body["op"])
        except Refused as refusal:
            answer = refusal.codes
            self.event_types.append("refused")
        if "id" in body:
            self.first_answers[body["id"]] = body, answer
        return answer

    def numbers(self, *states):
        return [number for number, checkpoint in self.checkpoints.items() if checkpoint.state in states]

    @property
    def open(self):
        return next((self.checkpoints[number] for number in self.numbers("open")), None)

    def protected(self):
        keys = keys_of(self.rollouts) | keys_of(self.redo_log)
        for checkpoint in map(self.checkpoints.get, self.numbers("open", "committed")):
            keys |= keys_of(checkpoint.rollouts) | {state["key"] for state in checkpoint.states.values() if state}
        return keys

    def views(self):
        protected = self.protected()
        standing = {key: "protected" if key in protected else "collectable" for key in self.recorded} | self.fates
        return {
            "protection": {(key, *self.recorded.get(key, ("orphan", None)), state) for key, state in standing.items()},
            "rollouts": {(name, r.shard, r.attempt, r.complete) for name, r in self.rollouts.items()},
            "calls": {
                (name, call, "sealed" if c.terminal else "running" if c.held else "offered", end_of(c)[0])
                for name, rollout in self.rollouts.items()
                for call, c in rollout.calls.items()
            },
            "checkpoints": {
                (n, c.label, c.weight_version, c.parent, c.pinned, c.state) for n, c in self.checkpoints.items()
            },
        }

    def redo_view(self):
        return {(name, *first) for name, first in self.came_back.items() if name in self.rollouts}

    def _start(self, c):
        refuse(run_exists=self.launch)
        self.launch, self.shards, self.keep = 1, c.shards, getattr(c, "keep", 2)
        self.redo = getattr(c, "redo", False)
        return {"launch": 1}

    def _restore(self, c):
        number = self.head if c.checkpoint is None else c.checkpoint
        if c.label:
            number = max((n for n in self.numbers("committed") if self.checkpoints[n].label == c.label), default=0)
        chosen = Record(shards=self.shards, rollouts={}, retired=set(), weight_version=None, meta=None)
        if c.forward:
            return self._go_forward(chosen if number is None else self._checkpoint(number, "committed"), number)
        if c.from_scratch:
            number = None
        else:
            refuse(no_checkpoint=number is None)
            chosen = deepcopy(self._checkpoint(number, "committed"))
        self._finish(c)
        self.launch, self.finished, self.head, self.incarnations = self.launch + 1, False, number, {}
        self.shards, self.rollouts, self.retired = chosen.shards, chosen.rollouts, chosen.retired
        for rollout in self.rollouts.values():
            _interrupt(rollout)
        restored = {"checkpoint": number, "weight_version": chosen.weight_version, "meta": chosen.meta}
        return {"launch": self.launch, "shards": sorted(self.shards), **restored}

    def _go_forward(self, chosen, number):
        refuse(forward_unavailable=not self.redo or self.finished or number != self.head)
        if self.open:
            self.open.state = "aborted"
        self.launch, self.incarnations = self.launch + 1, {}
        for name, rollout in self.redo_log.items():
            self.came_back.setdefault(name, rollout.retirement)
            self.retired.remove(name)
            rollout.shard = rollout.shard if rollout.shard in self.shards else min(self.shards)
        self.rollouts, self.redo_log = self.rollouts | self.redo_log, {}
        for rollout in self.rollouts.values():
            _interrupt(rollout)
        self.came_forward = keys_of(self.rollouts)
        restored = {"checkpoint": number, "weight_version": chosen.weight_version, "meta": chosen.meta}
        return {"launch": self.launch, "shards": sorted(self.shards), "forward": True, **restored}

    def _finish(self, c):
        if self.open:
            self.open.state = "aborted"
        self.finished, self.rollouts = True, {}
        self.redo_log, self.came_back, self.came_forward = {}, {}, set()

    def _join(self, c):
        refuse(unknown_shard=c.shard not in self.shards)
        incarnation = self.incarnations[c.shard] = self.incarnations.get(c.shard, 0) + 1
        for rollout in self.rollouts.values():
            if incarnation > 1 and rollout.shard == c.shard:
                _interrupt(rollout)
        return {"incarnation": incarnation, "state": self.head and self.checkpoints[self.head].states.get(c.shard)}

    def _reshard(self, c):
        moves = c.moves or {}
        refuse(
            checkpoint_open=self.open and len(self.open.digests) < len(self.open.shards),
            unknown_shard=set(moves.values()) - set(c.shards),
            unknown_rollout=moves.keys() - self.rollouts.keys() - self.retired,
            rollout_retired=moves.keys() & self.retired,
            shard_not_empty=any(r.shard not in c.shards and name not in moves for name, r in self.rollouts.items()),
        )
        self.shards = c.shards
        for name, shard in moves.items():
            if self.rollouts[name].shard != shard:
                self.rollouts[name].shard = shard
                _interrupt(self.rollouts[name])

    def _is_stale(self, c, shard):
        return c.incarnation is not None and c.incarnation != self.incarnations.get(shard)

    def _admit(self, c):
        refuse(
            rollout_exists=c.rollout in self.rollouts,
            rollout_retired=c.rollout in self.retired,
            unknown_shard=c.shard not in self.shards,
            stale_incarnation=self._is_stale(c, c.shard),
        )
        self.rollouts[c.rollout] = Record(shard=c.shard, attempt=1, complete=False, calls={})
        return {"attempt": 1}

    def _rollout(self, c, may_be_complete=False):
        refuse(rollout_retired=c.rollout in self.retired)
        refuse(unknown_rollout=c.rollout not in self.rollouts)
        rollout = self.rollouts[c.rollout]
        refuse(stale_attempt=c.attempt not in (None, rollout.attempt))
        refuse(stale_incarnation=self._is_stale(c, rollout.shard))
        refuse(rollout_complete=rollout.complete and not may_be_complete)
        return rollout

    def _supersede(self, c):
        rollout = self._rollout(c, may_be_complete=True)
        _carry(rollout)
        rollout.complete, rollout.calls = False, rollout.calls if c.carry else {}
        if not c.carry:
            self.came_back.pop(c.rollout, None)
        return {"attempt": rollout.attempt}

    def _complete(self, c):
        rollout = self._rollout(c)
        refuse(calls_unsealed=not all(name in rollout.calls and rollout.calls[name].terminal for name in c.calls))
        rollout.complete, rollout.calls = True, {name: rollout.calls[name] for name in c.calls}

    def _retire(self, c):
        self._rollout(c, may_be_complete=True)
        self._capture(c.rollout)
        rollout = self.rollouts.pop(c.rollout)
        self.retired.add(c.rollout)
        if self.redo:
            rollout.retirement = (len(self.event_types) + 1, c.outcome, c.batch)
            self.redo_log[c.rollout] = rollout

    def _withdraw(self, c):
        self._rollout(c, may_be_complete=True)
        refuse(checkpoint_open=self.open)
        del self.rollouts[c.rollout]
        self.came_back.pop(c.rollout, None)

    def _end_redo(self, c):
        def is_later(each):
            span = c.unversioned
            by_time = span and each.end and each.at > span["after"] and each.version <= span["up_to"]
            return each.key in self.came_forward and (by_time or each.version > c.weight_version)

        forgotten, tokens = {}, 0
        for name, rollout in self.rollouts.items():
            self.came_back.pop(name, None)
            if lost := sorted(which for which, call in rollout.calls.items() if any(map(is_later, payloads(call)))):
                tokens += sum(end_of(rollout.calls.pop(which))[0] for which in lost)
                forgotten[name], rollout.complete = lost, False
                _carry(rollout)
        return {"rollouts": len(forgotten), "tokens": tokens, "forgotten": forgotten}

    def _begin(self, c):
        calls = self._rollout(c).calls
        if left := calls.get(c.call):
            refuse(call_taken=left.held and not (c.restart is not None and left.only_consumed))
            refuse(prefix_available=c.restart is None)
        terms = {"admission": c.admission, "prompt_tokens": c.prompt_tokens, "max_tokens": c.max_tokens}
        calls[c.call] = Record(held=True, only_consumed=False, chunks=[], terminal=None, **terms)

    def _consume(self, c):
        call = self._rollout(c).calls.get(c.call)
        refuse(nothing_to_consume=call is None)
        refuse(call_taken=call.held)
        refuse(token_count_mismatch=c.prompt_tokens != call.prompt_tokens)
        refuse(admission_mismatch=c.admission != call.admission)
        refuse(weights_regressed=any(c.weight_version < each.version for each in payloads(call)))
        call.held = call.only_consumed = True
        tokens, end_digest = end_of(call)
        left = {"keys": [each.key for each in payloads(call)], "tokens": tokens, "digest": end_digest}
        if call.terminal:
            return {"state": "sealed", "remaining": 0, **left, **call.terminal.ending}
        remaining = call.max_tokens - tokens
        return {"state": "resumed" if remaining else "exhausted", "remaining": remaining, **left}

    def _held_call(self, c):
        call = self._rollout(c).calls.get(c.call)
        refuse(call_not_held=not (call and call.held))
        refuse(already_sealed=call.terminal)
        return call

    def _payload(self, c, call, kind, end, **own_codes):
        refuse(
            key_reused=c.key in self.recorded or c.key in self.fates,
            over_budget=end > call.max_tokens,
            weights_regressed=any(c.weight_version < each.version for each in call.chunks),
            checkpoint_due=self._awaited(c.rollout) and c.weight_version > self.open.weight_version,
            **own_codes,
        )
        self.recorded[c.key], call.only_consumed = (kind, c.bytes), False
        return Record(key=c.key, end=end, digest=c.digest, version=c.weight_version, at=len(self.event_types) + 1)

    def _cut(self, c):
        call = self._held_call(c)
        misplaced = c.offset != end_of(call)[0]
        call.chunks.append(self._payload(c, call, "chunk", c.offset + c.tokens, offset_mismatch=misplaced))
        return {"tokens": c.offset + c.tokens}

    def _seal(self, c):
        call = self._held_call(c)
        tokens, end_digest = end_of(call)
        proofs = {
            "token_count_mismatch": c.prefix_tokens != tokens or c.tokens < tokens,
            "prefix_mismatch": c.prefix_tokens == tokens and c.prefix_digest != end_digest,
        }
        call.terminal = self._payload(c, call, "terminal", c.tokens, **proofs)
        call.terminal.ending = {name: getattr(c, name) for name in ("finish_reason", "stop_reason", "reasoning_tokens")}

    def _awaited(self, name):
        return self.open and name in self.open.awaited

    def _capture(self, name):
        if self._awaited(name):
            self.open.awaited.remove(name)
            copy = self.open.rollouts[name] = deepcopy(self.rollouts[name])
            if any(each.version > self.open.weight_version for each in payloads_of(copy)):
                copy.complete, copy.calls = False, {}
                self.open.too_new.add(name)

    def _checkpoint(self, number, state):
        refuse(checkpoint_unavailable=number not in self.numbers(state))
        return self.checkpoints[number]

    def _prepare(self, c):
        live = [each for r in self.rollouts.values() for each in payloads_of(r) if each.key not in self.came_forward]
        refuse(checkpoint_open=self.open, weights_regressed=any(each.version > c.weight_version for each in live))
        given = {"label": c.label, "weight_version": c.weight_version, "meta": c.meta}
        moment = {"shards": list(self.shards), "retired": set(self.retired), "awaited": set(self.rollouts)}
        moment["too_new"] = set()  # the rollouts that are captured with no calls
        self.checkpoints[len(self.checkpoints) + 1] = Record(
            state="open", pinned=False, parent=self.head, rollouts={}, digests={}, states={}, **given, **moment
        )
        return {"checkpoint": len(self.checkpoints)}

    def _entry_fits(self, shard, entry):
        rollout = self.rollouts.get(entry["rollout"])
        if entry["rollout"] in self.retired or (rollout and (rollout.complete or entry["attempt"] < rollout.attempt)):
            return True
        if not rollout or rollout.shard != shard or entry["attempt"] != rollout.attempt:
            return False
        call = rollout.calls.get(entry["call"])
        if not (call and call.held):
            return False
        ends = [(0, None), *((chunk.end, chunk.digest) for chunk in call.chunks)]
        return bool(call.terminal) or (entry["tokens"], entry["digest"]) in ends

    def _fragment(self, c):
        checkpoint = self._checkpoint(c.checkpoint, "open")
        refuse(unknown_shard=c.shard not in checkpoint.shards)
        refuse(stale_incarnation=self._is_stale(c, c.shard))
        refuse(duplicate_fragment=c.shard in checkpoint.digests)
        refuse(fragment_digest_mismatch=c.digest != signed(c.body)["digest"])
        own = {name: r for name, r in self.rollouts.items() if r.shard == c.shard and self._awaited(name)}
        running = {(name, call, rollout.attempt) for name, rollout in own.items() for call in running_calls(rollout)}
        refuse(
            key_reused=c.state and (c.state["key"] in self.recorded or c.state["key"] in self.fates),
            fragment_mismatch=not all(self._entry_fits(c.shard, entry) for entry in c.calls),
            fragment_incomplete=running - {(each["rollout"], each["call"], each["attempt"]) for each in c.calls},
        )
        for name in own:
            self._capture(name)
        checkpoint.digests[c.shard], checkpoint.states[c.shard] = c.digest, c.state
        if c.state:
            self.recorded[c.state["key"]] = ("state", None)

    def _commit(self, c):
        checkpoint = self._checkpoint(c.checkpoint, "open")
        refuse(missing_fragments=set(checkpoint.shards) - checkpoint.digests.keys())
        checkpoint.state, self.head = "committed", c.checkpoint
        self.redo_log = {name: r for name, r in self.redo_log.items() if name not in checkpoint.retired}
        line = [self.head]
        while parent := self.checkpoints[line[-1]].parent:
            line.append(parent)
        unpinned = [number for number in reversed(self.numbers("committed")) if not self.checkpoints[number].pinned]
        preferred = [number for number in unpinned if number in line] + [n for n in unpinned if n not in line]
        released = [] if self.keep is None else sorted(preferred[self.keep :])
        for number in released:
            self.checkpoints[number].state = "released"
        return {"released": released, "digest": digest("".join(d for _, d in sorted(checkpoint.digests.items())))}

    def _abort(self, c):
        self._checkpoint(c.checkpoint, "open").state = "aborted"

    def _pin(self, c):
        self._checkpoint(c.checkpoint, "committed").pinned = c.pinned

    def _release(self, c):
        checkpoint = self._checkpoint(c.checkpoint, "committed")
        refuse(checkpoint_pinned=checkpoint.pinned, checkpoint_in_use=c.checkpoint == self.head and not self.finished)
        checkpoint.state = "released"
        if c.checkpoint == self.head:
            self.head = None

    def _condemn(self, c):
        if not self.holds:
            self.fates = dict.fromkeys(sorted(set(c.keys) - self.protected()), "condemned") | self.fates
        return {"condemned": sorted(self.fates.keys() & c.keys), "kept": sorted(c.keys - self.fates.keys())}

    def _deleted(self, c):
        refuse(not_condemned=c.keys - self.fates.keys())
        self.fates |= dict.fromkeys(c.keys, "deleted")

    def _hold(self, c):
        (self.holds.add if c.held else self.holds.discard)(c.name)


class _Command:
    """Reads an absent field as None."""

    def __init__(self, body):
        self.body = body

    def __getattr__(self, name):
        return self.body.get(name)
