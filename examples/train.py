"""GRPO on a tiny transformer, with two shard processes. Kill any of them at any moment, and run it again.

    python examples/train.py --run demo --dir /tmp/demo --steps 12

It needs torch. The last line's `trained_sha256` is the same with and without kills. See docs/guides/training.md.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch
from toy_task import END, MAX_TOKENS, TURNS, Episode, Policy, grpo_update, prompt_for, use_tool

from prefix_ledger import Ledger, LedgerError, Rollout, Run, errors

SHARDS = ["w0", "w1"]
GROUPS, GROUP_SIZE = 4, 8
CHECKPOINT_TIMEOUT = 180
SPAWN = multiprocessing.get_context("spawn")


class Weights:
    """A file for each version, named as the label of the checkpoints that need it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.published = SPAWN.RawValue("q", 0)  # the version that the shards are to use

    def newest_label(self) -> str | None:
        return max((path.stem for path in self.folder.glob("step-*.pt")), default=None)

    def label(self, version: int) -> str:
        return f"step-{version:06d}"

    def load(self, version: int) -> Any:
        return torch.load(self.folder / f"{self.label(version)}.pt", weights_only=True)

    def save(self, version: int, state: dict[str, Any]) -> None:
        """Whole or not at all, and durable on return."""
        self.folder.mkdir(parents=True, exist_ok=True)
        partial = self.folder / f"{self.label(version)}.partial"
        with partial.open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(partial.with_suffix(".pt"))
        for folder in (self.folder, *self.folder.parents[:2]):
            descriptor = os.open(folder, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)

    def remove_unneeded(self, run: Run) -> None:
        needed = {f"{checkpoint.label}.pt" for checkpoint in run.checkpoints()}
        for path in self.folder.glob("step-*"):
            if path.name not in needed:
                path.unlink()


class Worker:
    """One shard. Nothing in `play` knows whether there was a crash."""

    def __init__(self, ledger: Ledger, run: Run, name: str, weights: Weights) -> None:
        self.shard = ledger.join(run.name, name, launch=run.launch)
        self.weights, self.policy, self.version = weights, Policy().eval(), -1
        saved = json.loads(self.shard.state or "{}")
        self.episodes = {rollout: Episode(*saved[rollout]) for rollout in run.live(name) if rollout in saved}

    def serve(self) -> None:
        self.shard.flush_on_sigterm()
        # Another thread calls this, so an episode is replaced whole and never changed in place.
        self.shard.watch(state=lambda: json.dumps(self.episodes.copy()).encode())
        playing: list[Iterator[bool]] = []
        while not self.shard.draining:
            playing += map(self.play, self.shard.rollouts(only_new=True))
            if not playing:
                time.sleep(0.05)
            elif (version := self.weights.published.value) != self.version:
                self.policy.load_state_dict(self.weights.load(version)["policy"])
                self.version = version
            playing = [each for each in playing if next(each, False)]
        self.shard.drain()

    def play(self, rollout: Rollout) -> Iterator[bool]:
        """Yields after each token, so that the shard's rollouts take turns as they would in an engine."""
        name = rollout.name
        episode = self.episodes.get(name) or Episode(prompt_for(name.rpartition(".")[0]))
        for turn in range(episode.turn, TURNS):
            prompt, sampling = episode.context, {"eos_token_id": END}
            call = rollout.call(f"turn-{turn}", prompt, sampling, max_tokens=MAX_TOKENS, weight_version=self.version)
            while not call.done:
                token, logprob = self.policy.sample(name, prompt + call.ids)
                call.append([token], [logprob], weight_version=self.version)
                if token == END or not call.remaining:
                    call.seal("stop" if token == END else "length")
                yield True
            episode = self.episodes[name] = use_tool(episode, call.result.ids)
        rollout.complete({"reward": episode.reward})
        del self.episodes[name]


def shard_main(ledger: Ledger, run: Run, name: str, weights: Weights) -> None:
    def die_with_the_trainer() -> None:
        if trainer := multiprocessing.parent_process():
            trainer.join()
            os._exit(1)

    threading.Thread(target=die_with_the_trainer, daemon=True).start()
    with suppress(errors.Fenced):
        Worker(ledger, run, name, weights).serve()


class Trainer:
    def __init__(self, ledger: Ledger, options: argparse.Namespace) -> None:
        self.ledger, self.options = ledger, options
        self.weights = Weights(options.dir / "weights" / options.run)
        self.policy = Policy()
        self.optimiser = torch.optim.Adam(self.policy.parameters(), lr=0.01)
        self.progress: dict[str, Any] = {"steps": 0, "reward": None, "trained_sha256": hashlib.sha256().hexdigest()}
        self.processes: dict[str, BaseProcess] = {}
        self.preempted = False
        self.checkpointed_at = time.monotonic()
        self.run = self.start_or_restore()
        if restored := self.run.restored:
            saved = self.weights.load(restored.weight_version)
            self.policy.load_state_dict(saved["policy"])
            self.optimiser.load_state_dict(saved["optimiser"])
            self.progress.update(restored.meta or {})
            self.weights.published.value = restored.weight_version
            log(event="restored", checkpoint=restored.number, step=self.step)
        self.weights.remove_unneeded(self.run)

    @property
    def step(self) -> int:
        """How many steps are done, which is also the weights' version."""
        return int(self.progress["steps"])

    def start_or_restore(self) -> Run:
        run = (self.options.run, SHARDS, self.options.dir / "store")
        try:  # the label finishes a checkpoint whose crash fell between the weights' save and `commit`
            return self.ledger.start_or_restore(*run, label=self.weights.newest_label())
        except errors.CheckpointUnavailable:  # a shard had yet to contribute to it
            return self.ledger.start_or_restore(*run)

    def train(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "preempted", True))
        if self.run.restored is None:
            self.checkpoint(new_weights=True)
        while self.step < self.options.steps:
            names = self.admit(self.step)
            if self.options.overlap and self.step + 1 < self.options.steps:
                self.admit(self.step + 1)
            while not self.preempted and not set(names) <= set(self.run.completed()):
                self.revive(SHARDS)
                time.sleep(0.05)
                if time.monotonic() - self.checkpointed_at > self.options.checkpoint_seconds:
                    self.checkpoint()
            if self.preempted:
                self.checkpoint(last=True)
                return
            self.learn(names)
            self.checkpoint(new_weights=True)
        self.run.finish()

    def admit(self, step: int) -> list[str]:
        names = []
        for group in range(GROUPS):
            members = [f"step{step}.prompt{group}.{member}" for member in range(GROUP_SIZE)]
            self.run.admit(members, SHARDS[group % len(SHARDS)], exist_ok=True)
            names += members
        return names

    def learn(self, names: list[str]) -> None:
        batch = self.run.read(names)  # in our order, and not in that of their completion
        reward = grpo_update(self.policy, self.optimiser, batch, GROUP_SIZE)
        self.run.retire(batch)  # before `prepare`, because these weights have learned from them
        trained = [[each.name, [call.ids for call in each.calls]] for each in batch]
        digest = hashlib.sha256(json.dumps([self.progress["trained_sha256"], trained]).encode()).hexdigest()
        self.progress = {"steps": self.step + 1, "reward": round(reward, 4), "trained_sha256": digest}
        spanning = sum(len(call.spans) > 1 for each in batch for call in each.calls)
        log(event="trained", **self.progress, calls_spanning_versions=spanning)

    def checkpoint(self, *, new_weights: bool = False, last: bool = False) -> None:
        checkpoint = self.run.prepare(self.step, label=self.weights.label(self.step), meta=self.progress, last=last)
        if new_weights:
            self.weights.save(self.step, {"policy": self.policy.state_dict(), "optimiser": self.optimiser.state_dict()})
        for _ in range(CHECKPOINT_TIMEOUT):
            if not (status := checkpoint.wait(timeout=1)).missing:
                break
            self.revive(status.missing)
        if checkpoint.commit(timeout=0):  # the checkpoints that it released
            self.weights.remove_unneeded(self.run)
        self.weights.published.value = self.step
        self.checkpointed_at = time.monotonic()
        calls = {"cut": status.cut, "fell_back": status.fell_back}
        timings = {name: round(seconds, 3) for name, seconds in checkpoint.timings.items()}
        log(event="checkpoint", checkpoint=checkpoint.number, step=self.step, last=last, **calls, **timings)

    def revive(self, shards: list[str]) -> None:
        """Starts those that are not running."""
        for name in shards:
            if name not in self.processes or not self.processes[name].is_alive():
                process = SPAWN.Process(target=shard_main, args=(self.ledger, self.run, name, self.weights))
                process.start()
                self.processes[name] = process
                log(event="shard_started", shard=name, pid=process.pid)

    def stop_shards(self) -> None:
        for process in self.processes.values():
            process.kill()
            process.join()


def log(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description="GRPO on a tiny transformer. Run it again, and it continues.")
    parser.add_argument("--run", required=True, help="the run's name in the ledger")
    parser.add_argument("--dir", required=True, type=Path, help="the folder for payloads and weights")
    parser.add_argument("--steps", type=int, default=12, help="train until this many steps are done (default: 12)")
    parser.add_argument("--async", dest="overlap", action="store_true", help="generate the next batch while training")
    parser.add_argument("--checkpoint-seconds", type=float, default=0.2, help="in mid-generation (default: 0.2)")
    options = parser.parse_args()
    with Ledger.connect(poll_seconds=0.1) as ledger:
        trainer = Trainer(ledger, options)
        try:
            trainer.train()
        finally:
            trainer.stop_shards()
    log(**trainer.progress)
    return 0 if trainer.step >= options.steps else 128 + signal.SIGTERM


if __name__ == "__main__":
    try:
        sys.exit(main())
    except LedgerError as error:
        sys.exit(f"train.py: {error}")
