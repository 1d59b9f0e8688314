"""A small asynchronous trainer of two processes. It knows nothing of the ledger: `plugin.py` adds that.

    python examples/async_trainer.py --out /tmp/toy

The policy is a table of which digit follows which, and it learns to count upwards. A worker generates many rollouts
at once, and takes new weights in mid-call. The trainer learns from whichever end first, and drops the stale ones.
"""

from __future__ import annotations

import argparse
import asyncio
import hashlib
import json
import multiprocessing
import random
import shutil
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

DIGITS, END = 10, 0
MAX_TOKENS = 24


def probabilities(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    odds: NDArray[np.float64] = np.exp(logits - logits.max())
    return odds / float(odds.sum())


class Engine:
    """Each token comes with its log-probability, and the version of the weights that made it."""

    def __init__(self, token_seconds: float) -> None:
        self.weights, self.version, self._token_seconds = np.zeros((DIGITS, DIGITS)), 0, token_seconds

    async def stream(self, ids: list[int], max_tokens: int) -> AsyncIterator[tuple[int, float, int]]:
        token = ids[-1]
        for _ in range(max_tokens):
            await asyncio.sleep(self._token_seconds)
            chances = probabilities(self.weights[token])
            [token] = random.choices(range(DIGITS), chances.tolist())
            yield token, float(np.log(chances[token])), self.version
            if token == END:
                return


@dataclass
class Sample:
    name: str
    turns: list[list[int]]  # each with the last token of its prompt in front
    reward: float
    oldest_version: int


class Session:
    """All that an agent does to the world goes through here."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    async def generate(self, prompt: list[int]) -> tuple[list[int], int]:
        """The new tokens, and the version of the weights that began them."""
        tokens = [each async for each in self.engine.stream(prompt, MAX_TOKENS)]
        return [token for token, _, _ in tokens], tokens[0][2]

    async def tool(self, function: Callable[[], Any]) -> Any:
        return function()

    async def reward(self, function: Callable[..., float], *inputs: Any) -> Any:
        return function(*inputs)


def share_that_counts_up(turns: list[list[int]]) -> float:
    return float(np.mean([after == (before + 1) % DIGITS for turn in turns for before, after in pairwise(turn)]))


async def agent(session: Session, name: str) -> Sample:
    """Two turns, with a throw of a die between them."""
    prompt = [1 + int(name) % (DIGITS - 1)]
    first, version = await session.generate(prompt)
    throw = await session.tool(lambda: random.randint(1, 6))
    second, _ = await session.generate([*prompt, *first, throw])
    turns = [prompt + first, [throw, *second]]
    return Sample(name, turns, await session.reward(share_that_counts_up, turns), version)


class Worker:
    """It lives in the second process. Its inbox has prompts by their number, weights, and in the end None."""

    def __init__(self, token_seconds: float) -> None:
        self.engine = Engine(token_seconds)

    def main(self, inbox: Any, outbox: Any) -> None:
        asyncio.run(self.serve(inbox, outbox))

    async def serve(self, inbox: Any, outbox: Any) -> None:
        async def roll_out(name: str) -> None:
            try:
                outbox.put(await self.roll_out(name))
            except Exception as error:
                outbox.put(error)

        tasks = set()
        while (message := await asyncio.to_thread(inbox.get)) is not None:
            if isinstance(message, str):
                tasks.add(task := asyncio.create_task(roll_out(message)))
                task.add_done_callback(tasks.discard)
            else:
                self.engine.weights, self.engine.version = message
        for task in tasks:
            task.cancel()

    async def roll_out(self, name: str) -> Sample | None:
        return await agent(Session(self.engine), name)


class Trainer:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.weights, self.step, self.drawn = options, np.zeros((DIGITS, DIGITS)), 0, 0
        self.under_way: set[str] = set()
        self.arrived: dict[str, Sample] = {}
        context = multiprocessing.get_context("spawn")
        self._process, self._inbox, self._outbox = context.Process, context.Queue(), context.Queue()

    def folders(self) -> list[Path]:
        return sorted(self.options.out.glob("step-*"))

    def load(self, folder: Path | None) -> None:
        if folder:
            saved = np.load(folder / "state.npz")
            self.weights, self.step, self.drawn = saved["weights"], int(saved["step"]), int(saved["drawn"])

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        np.savez(folder / "state.npz", weights=self.weights, step=self.step, drawn=self.drawn)
        for older in self.folders()[: self.folders().index(folder)]:
            shutil.rmtree(older)

    def main(self) -> None:
        self.load(max(self.folders(), default=None))
        self.fit(Worker(self.options.token_seconds), [])

    def fit(self, worker: Worker, first_prompts: list[str]) -> None:
        process = self._process(target=worker.main, args=(self._inbox, self._outbox), daemon=True)
        process.start()
        self._inbox.put((self.weights, self.step))
        self.submit(first_prompts)
        while self.step < self.options.steps:
            self.refill()
            self.learn(self.take())
            self._inbox.put((self.weights, self.step))
            if self.step % self.options.save_every == 0 or self.step == self.options.steps:
                self.save(self.options.out / f"step-{self.step:06}")
        self._inbox.put(None)
        process.join()

    def draw(self, count: int) -> list[str]:
        self.drawn += count
        return [str(number) for number in range(self.drawn - count, self.drawn)]

    def submit(self, names: list[str]) -> None:
        self.under_way.update(names)
        for name in names:
            self._inbox.put(name)

    def refill(self) -> None:
        self.submit(self.draw(max(self.options.under_way - len(self.under_way), 0)))

    def receive(self) -> None:
        if isinstance(sample := self._outbox.get(), Exception):
            raise sample
        if sample and sample.name in self.under_way:
            self.arrived[sample.name] = sample

    def is_stale(self, sample: Sample) -> bool:
        return bool(self.step - sample.oldest_version > self.options.max_staleness)

    def take(self) -> list[Sample]:
        while True:
            if stale := [name for name, sample in self.arrived.items() if self.is_stale(sample)]:
                self.drop(stale)
            if len(self.arrived) >= self.options.batch_size:
                return list(self.arrived.values())[: self.options.batch_size]
            self.receive()

    def drop(self, names: list[str]) -> None:
        self._forget(names)
        print(json.dumps({"dropped": names}), flush=True)
        self.refill()

    def _forget(self, names: list[str]) -> None:
        self.under_way.difference_update(names)
        self.arrived = {name: sample for name, sample in self.arrived.items() if name not in names}

    def learn(self, batch: list[Sample]) -> None:
        """One step of REINFORCE."""
        gradient, reward = np.zeros_like(self.weights), float(np.mean([sample.reward for sample in batch]))
        for sample in batch:
            for before, after in (pair for turn in sample.turns for pair in pairwise(turn)):
                gradient[before] += (sample.reward - reward) * (
                    np.eye(DIGITS)[after] - probabilities(self.weights[before])
                )
        self.weights, self.step = self.weights + self.options.rate * gradient, self.step + 1
        self._forget(names := [sample.name for sample in batch])
        shown = hashlib.sha256(self.weights.tobytes()).hexdigest()[:12]
        print(json.dumps({"step": self.step, "reward": round(reward, 3), "weights": shown, "batch": names}), flush=True)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Teach a table to count.")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the weights")
    numbers = {"steps": 60, "save-every": 20, "batch-size": 4, "under-way": 16, "max-staleness": 5}
    for name, default in {**numbers, "rate": 1.0, "token-seconds": 0.02}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    return parser.parse_args()


if __name__ == "__main__":
    Trainer(parse()).main()
