"""GRPO on a tiny transformer, with two shard processes. Kill any of them at any moment, and run it again.

    python examples/train.py --run demo --dir /tmp/demo --steps 12

It needs torch. The last line's `trained_sha256` is the same with and without kills. See docs/guides/training.md.
"""

from __future__ import annotations

import argparse
import hashlib
import inspect
import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch
from toy_task import END, MAX_TOKENS, TURNS, Policy, as_tokens, grpo_update, prompt_for, reward_for, use_tool

from prefix_ledger import Ledger, LedgerError, Rollout, Run, errors

SHARDS = ["w0", "w1"]
GROUPS, GROUP_SIZE = 4, 8
CHECKPOINT_TIMEOUT = 180
SPAWN = multiprocessing.get_context("spawn")


class Weights:
    """A durable file for each saved version, and a scratch file that stands in for a broadcast to the shards."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.published = SPAWN.RawValue("q", -1)  # the version that the shards are to use

    def path(self, version: int) -> Path:
        return self.folder / f"step-{version:06d}.pt"

    def newest_version(self) -> int:
        return max((int(path.stem.removeprefix("step-")) for path in self.folder.glob("step-*.pt")), default=0)

    def save(self, version: int, state: dict[str, Any]) -> None:
        """Whole or not at all, and durable on return."""
        with self.path(version).with_suffix(".partial").open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, self.path(version))
        for folder in (self.folder, *self.folder.parents[:2]):
            descriptor = os.open(folder, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)

    def remove_unneeded(self, run: Run) -> None:
        needed = {self.path(checkpoint.weight_version) for checkpoint in run.checkpoints()}
        for path in set(self.folder.glob("step-*")) - needed:
            path.unlink()

    def publish(self, version: int, policy: Policy) -> None:
        torch.save((version, policy.state_dict()), self.folder / "published.partial")
        os.replace(self.folder / "published.partial", self.folder / "published.pt")
        self.published.value = version

    def receive(self, policy: Policy) -> int:
        version, state = torch.load(self.folder / "published.pt", weights_only=True)
        policy.load_state_dict(state)
        return int(version)


class Worker:
    """One shard. Nothing in `play` knows whether there was a crash."""

    def __init__(self, ledger: Ledger, run: Run, name: str, weights: Weights) -> None:
        self.shard = ledger.join(run.name, name, launch=run.launch)
        self.weights, self.policy, self.version = weights, Policy().eval(), -1

    def serve(self) -> None:
        self.shard.flush_on_sigterm()
        self.shard.watch()
        playing: list[Iterator[bool]] = []
        with self.shard:
            while not self.shard.draining:
                if self.weights.published.value >= 0:
                    playing += map(self.play, self.shard.rollouts(only_new=True))
                if not playing:
                    time.sleep(0.05)
                elif self.weights.published.value > self.version:
                    self.version = self.weights.receive(self.policy)
                playing = [each for each in playing if next(each, False)]

    def play(self, rollout: Rollout) -> Iterator[bool]:
        """Yields after each token, so that the shard's rollouts take turns as they would in an engine."""
        context, total = prompt_for(rollout.name.rpartition(".")[0]), 0
        for turn in range(TURNS):
            sampling = {"eos_token_id": END}
            call = rollout.call(f"turn-{turn}", context, sampling, max_tokens=MAX_TOKENS, weight_version=self.version)
            while not call.done:
                token, logprob = self.policy.sample(rollout.name, context + call.ids)
                call.append([token], [logprob], weight_version=self.version)
                if token == END or not call.remaining:
                    call.seal("stop" if token == END else "length")
                yield True
            total = rollout.once(f"till-{turn}", partial(use_tool, total, call.result.ids))
            context = context + call.result.ids + as_tokens(total)
        rollout.complete({"reward": reward_for(total)})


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
        version = self.weights.newest_version()
        if version:
            saved = torch.load(self.weights.path(version), weights_only=True)
            self.policy.load_state_dict(saved["policy"])
            self.optimiser.load_state_dict(saved["optimiser"])
            self.progress = saved["progress"]
        # Only now, since it checks that these are the weights which the checkpoint saved.
        self.run = ledger.start_or_restore(
            options.run,
            SHARDS,
            options.dir / "store",
            redo=True,
            weight_version=version,
            weights=self.policy,
            fingerprint={"reward": inspect.getsource(reward_for), "tool": inspect.getsource(use_tool)},
        )
        if self.run.launch > 1:
            log(event="restored", step=self.step, went_forward=self.run.went_forward, tokens_kept=self.run.kept.tokens)
        self.weights.folder.mkdir(parents=True, exist_ok=True)
        self.weights.remove_unneeded(self.run)

    @property
    def step(self) -> int:
        """How many steps are done, which is also the weights' version."""
        return int(self.progress["steps"])

    def train(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "preempted", True))
        while self.step < self.options.steps:
            # The shards get no weights until the redo is over: what they have left to do needs the newest.
            came_back = self.run.redo()
            names = came_back[0].names if came_back else self.generate()
            if self.preempted:
                return
            self.learn(names)
            if self.step % self.options.save_every == 0 or self.step == self.options.steps:
                self.save()
        self.run.finish()

    def generate(self) -> list[str]:
        self.weights.publish(self.step, self.policy)
        names = self.admit(self.step)
        if self.options.overlap and self.step + 1 < self.options.steps:
            self.admit(self.step + 1)
        while not self.preempted and not set(names) <= set(self.run.completed()):
            self.revive(SHARDS)
            time.sleep(0.05)
        return names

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
        self.run.retire(batch)  # before these weights generate or are saved
        trained = [[each.name, [call.ids for call in each.calls]] for each in batch]
        digest = hashlib.sha256(json.dumps([self.progress["trained_sha256"], trained]).encode()).hexdigest()
        self.progress = {"steps": self.step + 1, "reward": round(reward, 4), "trained_sha256": digest}
        spanning = sum(len(call.spans) > 1 for each in batch for call in each.calls)
        log(event="trained", **self.progress, calls_spanning_versions=spanning)

    def save(self) -> None:
        checkpoint = self.run.prepare(self.step)
        for _ in range(CHECKPOINT_TIMEOUT):
            if not (status := checkpoint.wait(timeout=1)).missing:
                # Only now, so that a restart which finds these weights can always commit their checkpoint.
                state = {"policy": self.policy.state_dict(), "optimiser": self.optimiser.state_dict()}
                self.weights.save(self.step, {**state, "progress": self.progress})
                break
            self.revive(status.missing)
        checkpoint.commit(timeout=0)
        self.weights.remove_unneeded(self.run)
        timings = {name: round(seconds, 3) for name, seconds in checkpoint.timings.items()}
        log(event="checkpoint", checkpoint=checkpoint.number, step=self.step, **timings)

    def revive(self, shards: list[str]) -> None:
        """Starts those that are not running."""
        for name in shards:
            if name not in self.processes or not self.processes[name].is_alive():
                process = SPAWN.Process(target=shard_main, args=(self.ledger, self.run, name, self.weights))
                process.start()
                self.processes[name] = process
                log(event="shard_started", shard=name, pid=process.pid)

    def stop_shards(self) -> None:
        """SIGTERM has each flush its tokens and exit."""
        for process in self.processes.values():
            process.terminate()
        for process in self.processes.values():
            process.join(timeout=20)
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
    parser.add_argument("--save-every", type=int, default=4, help="steps between saves of the weights (default: 4)")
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
