"""A plug-in for `async_trainer.py`, and the pattern for a real trainer's.

    python examples/plugin.py --out /tmp/toy

Kill it at any moment and run it again. It learns again from the recorded batches, which gives the weights that it
had, and then continues the rollouts that were under way from their last saved token.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable
from pathlib import Path
from typing import Any

from async_trainer import END, MAX_TOKENS, Engine, Sample, Session, Trainer, Worker, agent, parse

from prefix_ledger import AsyncEpisode, Invitation, OutputDir, errors, join_async_job, newest_save
from prefix_ledger.engines import Rest, Source, Tokens


class EngineSource(Source):
    """It makes one request. The budget, the retries and the seal are the ledger's."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def stream(self, rest: Rest) -> AsyncGenerator[Tokens]:
        async for token, logprob, version in self._engine.stream(rest.ids, rest.max_tokens):
            yield Tokens([token], [logprob], "stop" if token == END else None, weight_version=version)
        yield Tokens(finish_reason="length")


class DurableSession(Session):
    def __init__(self, engine: Engine, episode: AsyncEpisode) -> None:
        self._source, self._episode = EngineSource(engine), episode

    async def generate(self, prompt: list[int]) -> tuple[list[int], int]:
        result = await self._episode.generate(self._source, prompt, {"eos_token_id": END}, max_tokens=MAX_TOKENS)
        return result.ids, result.versions[0]

    async def tool(self, function: Callable[[], Any]) -> Any:
        return await self._episode.tool(function)

    async def reward(self, function: Callable[..., float], *inputs: Any) -> Any:
        return await self._episode.reward(function, *inputs)


class DurableWorker(Worker):
    def __init__(self, token_seconds: float, invitation: Invitation) -> None:
        super().__init__(token_seconds)
        self._invitation = invitation

    async def serve(self, inbox: Any, outbox: Any) -> None:
        async with join_async_job(self._invitation, "worker") as self._worker:
            self._worker.weight_version = lambda: self.engine.version
            await super().serve(inbox, outbox)

    async def roll_out(self, name: str) -> Sample | None:
        try:
            sample: Sample = await self._worker.play(
                name, lambda episode: agent(DurableSession(self.engine, episode), name)
            )
        except errors.RolloutRetired:  # the trainer has dropped it again, as it did before the crash
            return None
        return sample


class DurableTrainer(Trainer):
    def main(self) -> None:
        saved = newest_save(self.folders())
        self.load(saved.folder)
        with OutputDir(self.options.out, saved) as out:
            self._job = out.open_job(weights=lambda: self.weights, shard=None, workers=["worker"], timed_batches=True)
            self.fit(DurableWorker(self.options.token_seconds, self._job.invitation), self._job.pending)
            out.finish(self._job)

    def draw(self, count: int) -> list[str]:
        super().draw(count)
        return self._job.draw(count)

    def take(self) -> list[Sample]:
        while recorded := self._job.next_batch(self.options.batch_size):
            outcome, names = recorded
            if outcome == "dropped":
                self.drop(names)
                continue
            while not self.arrived.keys() >= set(names):
                self.receive()
            batch = [self.arrived[name] for name in names]
            if not any(map(self.is_stale, batch)):
                return batch
            self._job.end_redo("the limit on staleness is tighter than it was")
        return super().take()

    def drop(self, names: list[str]) -> None:
        self._job.retire(names, "dropped")
        super().drop(names)

    def learn(self, batch: list[Sample]) -> None:
        super().learn(batch)
        self._job.retire([sample.name for sample in batch])

    def save(self, folder: Path) -> None:
        with self._job.save(folder):
            super().save(folder)


if __name__ == "__main__":
    DurableTrainer(parse()).main()
