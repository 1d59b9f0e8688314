"""The processes of the parity tests' job: a trainer, shards and the collector."""

import itertools
import json
import os
import sys
import time
from pathlib import Path

from prefix_ledger import Ledger
from prefix_ledger.cli.main import main
from prefix_ledger.core.digests import fragment_digest
from prefix_ledger.postgres.write.journal import Journal
from tests.support.jobs import parity_engine as engine
from tests.support.jobs.puppets import Role, reach

_CALL_FIELDS = (
    *("name", "prompt_ids", "ids", "logprobs", "versions"),
    *("finish_reason", "stop_reason", "prompt_tokens", "tokens", "reasoning_tokens"),
)


class Trainer(Role):
    def __init__(self, url, name, store):
        self.ledger, self.name, self.store = Ledger.connect(url), name, store

    def start(self, shards, **target):
        """The launch, and the checkpoint that it came from."""
        self.run = self.ledger.start_or_restore(self.name, shards, self.store, **target)
        return self.run.launch, self.run.restored and self.run.restored.number

    def admit(self, homes):
        for rollout, shard in homes.items():
            self.run.admit(rollout, shard)

    def prepare(self, **options):
        self.checkpoint = self.run.prepare(0, **options)
        return self.checkpoint.number

    def wait(self, timeout):
        return self.checkpoint.wait(timeout)

    def commit(self, timeout=60):
        return [released.number for released in self.checkpoint.commit(timeout)]

    def read(self):
        """All that a trainer would learn from."""
        return {
            each.name: {"meta": each.meta, "calls": [{f: getattr(c, f) for f in _CALL_FIELDS} for c in each.calls]}
            for each in self.run.read(self.run.completed())
        }

    def retire(self, rollouts):
        self.run.retire(rollouts)

    def give_everything_up(self):
        self.run.finish()
        for checkpoint in self.run.checkpoints():
            checkpoint.release()


class Shard(Role):
    """It notes each request, token and use of the tool in a file, which outlives it. It cuts only when told to."""

    def __init__(self, url, run, name, launch, work):
        self.ledger, self.joining = Ledger.connect(url, poll_seconds=0.1), (run, name, launch)
        self.work = os.open(work, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self.playing, self.reached = {}, {}
        self.continues = ["stop"]

    def join(self):
        """The state that it got back, and the states that it inherited."""
        run, name, launch = self.joining
        self.shard = self.ledger.join(run, name, launch=launch, flush_seconds=3600)
        states = [self.shard.state, *self.shard.inherited.values()]
        self.episodes = {k: v for state in filter(None, states) for k, v in json.loads(state)["episodes"].items()}
        return self.shard.state, self.shard.inherited

    def state(self):
        state = json.dumps({"shard": self.shard.name, "episodes": self.episodes.copy()}).encode()
        reach("state taken")
        return state

    def forget_stop_strings(self):
        self.continues = []

    def _note(self, *what):
        os.write(self.work, json.dumps(what).encode() + b"\n")

    def _play(self, rollout):
        """Yields the turn and its tokens so far: once the call is open, and after each token."""
        name, kind = rollout.name, engine.kind_of(rollout.name)
        episode = self.episodes.get(name) or engine.new_episode(name)
        for turn in range(episode["turn"], engine.TURNS):
            call = rollout.call(
                f"turn-{turn}",
                episode["context"],
                kind.sampling,
                max_tokens=kind.max_tokens,
                continues=self.continues,
                ending=(lambda ids: engine.ending_of(kind, ids)) if kind.reasons else None,
            )
            yield turn, call.tokens
            if not call.done:
                yield from self._generate(name, turn, call, episode["context"])
            self._note("tool", name, turn)
            episode = self.episodes[name] = engine.use_tool(episode, call.result.ids)
        rollout.complete({"notebook": episode["notebook"]})

    def _generate(self, name, turn, call, prompt):
        kind, ending = engine.kind_of(name), None
        self._note("request", name, turn, call.tokens, call.remaining)
        for token, logprob in itertools.islice(engine.stream(kind, prompt, call.ids), call.remaining):
            self._note("token", name, turn, call.tokens)
            call.append([token], [logprob])
            yield turn, call.tokens
            if ending := engine.ending_of(kind, call.ids):
                break
        self._note("sealing", name, turn)
        call.seal(ending.finish_reason, stop_reason=ending.stop_reason, reasoning_tokens=ending.reasoning_tokens)

    def _take_rollouts(self):
        for rollout in self.shard.rollouts(only_new=True):
            self.playing[rollout.name], self.reached[rollout.name] = self._play(rollout), (-1, 0)

    def _advance(self, name, goal):
        while self.reached[name] < goal:
            self.reached[name] = next(self.playing[name], (engine.TURNS, 0))

    def generate(self, turn, tokens=None, only=None):
        """Takes each rollout as far as that turn and token, by default its last, and does not seal that call."""
        self._take_rollouts()
        for name in self.playing:
            if only is None or name in only:
                self._advance(name, (turn, engine.kind_of(name).tokens if tokens is None else tokens))

    def finish(self, only=None):
        self.generate(engine.TURNS, 0, only)

    def finish_those_in_hand(self):
        """Asking for rollouts would wait for a cut that is under way."""
        for name in self.playing:
            self._advance(name, (engine.TURNS, 0))

    def flush(self):
        self.shard.flush()

    def contribute(self, checkpoint):
        return self.shard.contribute(checkpoint, state=self.state)

    def watch(self):
        self.shard.watch(self.state)

    def heed_sigterm(self):
        self.shard.flush_on_sigterm()

    def generate_until_told(self, turn, tokens, drain_timeout=60):
        """Goes slowly towards that token, and stops wherever the notice finds it. Returns what `drain` does."""
        self._take_rollouts()
        position = 0
        while not self.shard.draining:
            position = min(position + 1, tokens)
            for name in self.playing:
                self._advance(name, (turn, position))
            time.sleep(0.03)
        return self.shard.drain(drain_timeout)

    def alter_next_fragment(self, alteration):
        """As if something between the client and the ledger changed it."""
        apply = Journal.apply

        def altering(journal, commands):
            for command in commands:
                if isinstance(command, dict) and command["op"] == "fragment":
                    Journal.apply = apply
                    _alter(command, alteration)
            return apply(journal, commands)

        Journal.apply = altering


def _alter(fragment, alteration):
    if alteration.startswith("a count"):
        fragment["calls"][0]["tokens"] -= 1
    else:
        del fragment["calls"][0]
    if alteration.endswith("signed again"):
        fragment["digest"] = fragment_digest(fragment)


class Collector(Role):
    """The real `prefix-ledger gc --watch`. Its deletes fail while the file `jam` exists: root ignores permissions."""

    def __init__(self, url, run, jam, log):
        unlink = os.unlink

        def unlink_unless_jammed(*args, **options):
            if Path(jam).exists():
                raise PermissionError(13, "Permission denied")
            unlink(*args, **options)

        os.unlink = unlink_unless_jammed
        for stream in (1, 2):
            os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
        sys.argv = ["prefix-ledger", "gc", run, "--watch", "--interval", "0.1", "--url", url]
        main()
