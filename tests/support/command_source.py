"""Random commands for one run: most of them what a sound job would send next, the rest slightly wrong."""

from tests.support.commands import Commands, digest, entry, signed
from tests.support.oracle import end_of, payloads, payloads_of, running_calls

SHARDS = ("s0", "s1", "s2")
CALLS = ("c", "d", 'NULL, {"é"} \\')
LABELS = ("a", "b", None)
WEIGHTS = {
    "work": 50,
    "checkpoint": 16,
    "admit": 5,
    "condemn": 5,
    "retry": 4,
    "supersede": 3,
    "complete": 3,
    "retire": 2,
    "withdraw": 0.7,
    "end_redo": 0.2,
    "join": 2,
    "reshard": 2,
    "restore": 2,
    "deleted": 2,
    "pin": 1,
    "release": 1,
    "hold": 1,
    "finish": 0.3,
    "abort": 0.5,
    "start": 0.2,
}


class CommandSource:
    """With `redo`, the run is started with a redo log, retires more, and goes forward at most restores."""

    def __init__(self, run, oracle, random, redo=False):
        self.run, self.oracle, self.random, self.redo = run, oracle, random, redo
        self.weights = {**WEIGHTS, "retire": 4, "restore": 3, "end_redo": 2} if redo else WEIGHTS
        self.count = self.version = 0
        self.with_ids = []

    def next(self, kinds=WEIGHTS):
        self.count += 1
        self.c = Commands(self.run, self.oracle.launch)
        [kind] = self.random.choices(list(kinds), [self.weights[kind] for kind in kinds])
        if not self.oracle.launch and self.chance(0.7):
            kind = "start"
        elif self.oracle.finished and self.chance(0.4):
            kind = self.pick(["restore", "release"])
        command = getattr(self, "_" + kind)()
        if self.chance(0.15):
            command = self._spoiled(command)
        if "id" not in command and self.chance(0.3):
            command["id"] = f"id{self.count}"
            self.with_ids.append(command)
        return command

    def flush(self):
        """Cuts whose keys and ids count up, with a flaw now and then. Each must be sent before the next."""
        self.count += 1
        c, pack, member = Commands(self.run, self.oracle.launch), f"f{self.count}", self.pick([0, 254])
        with_ids, signed_by_shard = self.chance(0.8), self.chance(0.5)
        calls = [(name, which) for name, each in self.oracle.rollouts.items() for which in running_calls(each)]
        for n, (name, which) in enumerate(calls * 2):
            rollout = self.oracle.rollouts[name]
            fields = {"call": which, "attempt": rollout.attempt, "weight_version": self.version}
            fields["incarnation"] = self.oracle.incarnations.get(rollout.shard) if signed_by_shard else None
            size = self.pick([None, 7, 7, 7, 2**31 - 1, 2**31] if self.chance(0.3) else [7])
            cut = c.cut(name, f"{pack}#{member + n}", end_of(rollout.calls[which])[0], 1, bytes=size, **fields)
            if with_ids:
                cut["id"] = f"{self.pick(['i', 'é'] if self.chance(0.1) else ['i'])}.{64 * self.count + n:08x}"
                self.with_ids.append(cut)
            yield self._spoiled(cut) if self.chance(0.05) else cut

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, items, otherwise=None):
        return self.random.choice(list(items)) if items else otherwise

    def some(self, items, probability=0.5):
        return [item for item in items if self.chance(probability)]

    def new_key(self, ahead=0):
        """Most are numbered, as a pack's members are."""
        count = self.count + ahead
        return f"p{count // 40}#{count % 40 * 9}" if count % 3 else f"k/{count}"

    def any_key(self):
        """An old one, or one that a command is about to record."""
        return self.pick([*self.oracle.recorded][-12:] + [*self.oracle.fates][-3:] + [self.new_key(ahead=2)])

    def any_rollout(self):
        return f"r{self.random.randrange(4 + self.count // 25)}"

    def _spoiled(self, command):
        """The command with one field changed to another value of the same shape."""
        name = self.pick(sorted(command.keys() - {"op", "run", "keep", "reasoning_tokens"}))
        value = command.get(name)
        if type(value) is int:
            value = value + 1 if value < 2 or name == "tokens" or self.chance(0.5) else value - 1
        elif name in ("digest", "admission", "prefix_digest"):
            return {**command, name: digest("other")}
        elif name == "state":
            value = {"key": self.any_key(), "digest": digest(0)}
        elif name == "moves":
            value = {**dict(self.some(value.items())), self.any_rollout(): self.pick(SHARDS)}
        elif name == "calls" and command["op"] == "fragment":
            value = self.some(value)
        else:
            others = {
                "rollout": self.any_rollout(),
                "key": self.any_key(),
                "shard": self.pick(SHARDS),
                "call": self.pick(CALLS),
            }
            value = others.get(name, value)
        command = {**command, name: value} if name else dict(command)
        return signed(command) if command["op"] == "fragment" else command

    def _on_rollout(self, build):
        if not self.oracle.rollouts:
            return self._admit()
        name = self.pick(self.oracle.rollouts)
        rollout = self.oracle.rollouts[name]
        incarnation = self.pick([None, self.oracle.incarnations.get(rollout.shard)])
        return {**build(name, rollout), "attempt": rollout.attempt, "incarnation": incarnation}

    def _work(self):
        self.version += self.chance(0.08)
        return self._on_rollout(self._on_call)

    def _on_call(self, name, rollout):
        which = self.pick(CALLS[: self.random.randint(1, 3)])
        call, c = rollout.calls.get(which), self.c
        if call is None and self.chance(0.04):
            return c.consume(name, call=which)
        if call is None or self.chance(0.4 if call.terminal or call.only_consumed else 0.08):
            return c.begin(name, call=which, max_tokens=self.pick([4, 9, 30]), restart=self.pick([None, "why"]))
        common = {"call": which, "weight_version": self.version}
        if self.chance(0.05 if call.held else 0.9):
            return c.consume(name, **common)
        end = end_of(call)[0]
        if end < call.max_tokens and self.chance(0.75):
            return c.cut(name, self.new_key(), end, self.random.randint(1, 3), bytes=self.pick([None, 7]), **common)
        ending = {"stop_reason": self.pick([None, 5, "\n"]), "reasoning_tokens": self.pick([None, 0])}
        return c.seal(name, self.new_key(), end, max(0, end + self.pick([0, 0, 1, 1, 2, -1])), **ending, **common)

    def _checkpoint(self):
        oracle = self.oracle
        if not oracle.open or self.chance(0.04):
            version = max(0, self.version - self.chance(0.15))
            return self.c.prepare(version, label=self.pick(LABELS), meta=self.pick([None, {"n": self.count / 2}]))
        waiting = [shard for shard in oracle.open.shards if shard not in oracle.open.digests]
        if self.chance(0.05 if waiting else 0.85):
            return self.c.commit(len(oracle.checkpoints))
        shard = self.pick(waiting or SHARDS)
        if shard not in oracle.incarnations and self.chance(0.9):
            return self.c.join(shard)
        state = self.pick([None, {"key": self.new_key(), "digest": digest(self.count)}])
        incarnation = oracle.incarnations.get(shard, 1)
        return self.c.fragment(len(oracle.checkpoints), shard, self._index(shard), incarnation=incarnation, state=state)

    def _index(self, shard):
        entries = {}
        for name, rollout in self.oracle.rollouts.items():
            for which, call in running_calls(rollout).items() if rollout.shard == shard else ():
                end = self.pick([0, *(each.end for each in payloads(call))])
                entries[name, which] = entry(name, end, which, rollout.attempt)
        if self.chance(0.3):
            name = self.pick([*self.oracle.rollouts, self.any_rollout()])
            attempt = getattr(self.oracle.rollouts.get(name), "attempt", 1) + self.pick([-1, 0, 0, 1])
            entries[name, "c"] = entry(name, self.random.randrange(4), "c", attempt)
        return self.some(entries.values(), 0.97)

    def _start(self):
        start = self.c.start(SHARDS[: self.random.randint(1, 2)], keep=self.pick([1, 2, 2, 3, 3, None]))
        return {**start, "redo": True} if self.redo else start

    def _admit(self):
        name = f"r{len(self.oracle.retired) + len(self.oracle.rollouts)}" if len(self.oracle.rollouts) < 5 else None
        shard = self.pick(self.oracle.shards, "s0")
        return self.c.admit(name or self.any_rollout(), shard, incarnation=self.oracle.incarnations.get(shard))

    def _supersede(self):
        return self._on_rollout(lambda name, _: self.c.supersede(name, carry=self.chance(0.8)))

    def _complete(self):
        def build(name, rollout):
            return self.c.complete(
                name, [n for n, call in rollout.calls.items() if self.chance(0.9 if call.terminal else 0.2)]
            )

        return self._on_rollout(build)

    def _retire(self):
        batch = {"batch": self.pick([None, self.count // 20])} if self.redo else {}
        return self._on_rollout(lambda name, _: self.c.retire(name, outcome=self.pick(["trained", "dropped"]), **batch))

    def _withdraw(self):
        return self._on_rollout(lambda name, _: self.c.withdraw(name))

    def _end_redo(self):
        """Its limits are taken from the live payloads, so that some fall on each side of them."""
        live = [each for rollout in self.oracle.rollouts.values() for each in payloads_of(rollout)]
        near = self.pick(live)
        version, position = (near.version, near.at) if near else (self.version, 1)
        span = {"after": position - self.chance(0.5), "up_to": self.pick([0, version])}
        given = {"unversioned": self.pick([None, span]), "evidence": self.pick([None, {"drift": self.count / 64}])}
        return self.c.end_redo(max(0, version - self.chance(0.5)), reason=self.pick([None, "why"]), **given)

    def _join(self):
        return self.c.join(self.pick(self.oracle.shards, "s0"))

    def _reshard(self):
        shards = self.some(SHARDS) or ["s1"]
        moving = [name for name, r in self.oracle.rollouts.items() if self.chance(0.3 if r.shard in shards else 0.9)]
        return self.c.reshard(shards, moves={name: self.pick(shards) for name in moving})

    def _committed(self):
        return self.pick(self.oracle.numbers("committed"), 1)

    def _restore(self):
        if self.redo and self.chance(0.7):
            self.version = max(0, self.version - self.pick([0, 1, 2]))  # the trainer has yet to catch up
            target = self.pick([{}, {}, {}, {}, {"checkpoint": self._committed()}, {"label": self.pick(LABELS)}])
            return self.c.restore(forward=True, meta=self.pick([None, {"n": self.count}]), **target)
        named = [{"checkpoint": self._committed()}] * 5
        return self.c.restore(**self.pick([*named, {}, {}, {"label": self.pick(LABELS)}, {"from_scratch": True}]))

    def _finish(self):
        return self.c.finish()

    def _abort(self):
        return self.c.abort(len(self.oracle.checkpoints))

    def _pin(self):
        return self.c.pin(self._committed(), self.chance(0.7), launch=self.pick([None, self.oracle.launch]))

    def _release(self):
        return self.c.release(self._committed())

    def _condemn(self):
        return self.c.condemn(*dict.fromkeys([*self.some(self.oracle.recorded, 0.3), self.any_key()]))

    def _deleted(self):
        return self.c.deleted(*dict.fromkeys(self.some(self.oracle.fates) + self.some([self.any_key()], 0.3)))

    def _hold(self):
        return self.c.hold(self.pick("gh"), self.chance(0.3))

    def _retry(self):
        return self.pick(self.with_ids[-8:] + self.with_ids[:2]) or self._work()
