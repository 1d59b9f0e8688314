"""Kills of a job with a redo log. Each ends with the unbroken job's weights, and has nothing generated twice."""

import asyncio
import json
import os
import random
import signal
import uuid
from collections import Counter
from contextlib import closing

import pytest

from prefix_ledger import open_async_job
from tests.support.jobs.puppets import Puppet, Role
from tests.support.jobs.redo_job import RedoJob
from tests.support.processes import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def unbroken(module_url, tmp_path_factory):
    with closing(RedoJob(module_url, tmp_path_factory.mktemp("unbroken"))) as job:
        job.restore("a")
        return job.finish()


@pytest.fixture
def job(module_url, tmp_path):
    with closing(RedoJob(module_url, tmp_path)) as job:
        job.restore("ab")
        yield job


def assert_nothing_was_lost(job, unbroken):
    assert job.finish() == unbroken
    assert (job.regenerated(), job.repeated_tool_calls()) == ({}, set())


@pytest.mark.parametrize(("step", "shards"), [(2, "ab"), (5, "ab"), (5, "a"), (5, "c")])
def test_a_kill_in_mid_call_two_steps_past_the_start_or_a_save(job, unbroken, step, shards):
    job.train(step)
    job.generate(stop_at=20)
    job.crash_and_restore(shards)
    assert job.trainer.position()[0] == step - 2
    assert_nothing_was_lost(job, unbroken)


@pytest.mark.parametrize(
    ("point", "loaded"),
    [("before prepare", 3), ("after prepare", 3), ("mid-save", 3), ("before commit", 6), ("after commit", 6)],
)
def test_a_kill_before_in_or_after_a_save(job, unbroken, point, loaded):
    job.train(6, save_last=False)
    job.trainer.dies_at(point, "save")
    job.crash_and_restore("ab")
    assert job.trainer.position()[0] == loaded
    assert_nothing_was_lost(job, unbroken)


@pytest.mark.parametrize("point", ["before retire", "after retire"])
def test_a_kill_in_mid_redo(job, unbroken, point):
    job.train(5)
    job.generate(stop_at=20)
    job.crash_and_restore("ab")
    job.train(4)
    job.trainer.dies_at(point, "learn")
    job.crash_and_restore("b")
    assert_nothing_was_lost(job, unbroken)


def test_kills_in_a_row(job, unbroken):
    job.train(2)
    job.generate(stop_at=10)
    job.crash()
    job.new_trainer().dies_at("after restore", "start", ["a"])
    job.restore("ab")
    job.train(2)
    job.generate(stop_at=30)
    job.crash_and_restore("ab")
    job.crash_and_restore("a")
    assert_nothing_was_lost(job, unbroken)


AGENTS, TURNS = 64, 5


class Agents(Role):
    """Each tool returns a fresh id, which goes into the next prompt. The file `work` says what ran, and when."""

    def __init__(self, url, folder):
        self.url, self.folder = url, folder
        self.work = os.open(folder / "work", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def note(self, *what):
        os.write(self.work, json.dumps(what).encode() + b"\n")

    async def agent(self, job, name):
        rollout, context, pace = await job.rollout(name), [1], random.Random(name)

        async def tool():
            self.note("ran", name, turn, os.getpid())
            await asyncio.sleep(pace.random() * 0.2)
            return list(uuid.uuid4().bytes)

        for turn in range(TURNS):
            call = await rollout.call(f"turn-{turn}", context, max_tokens=1)
            if not call.done:
                call.append([sum(context)], [0.0])
                await call.seal("length")
            context = context + call.result.ids + await rollout.once(f"tool-{turn}", tool)
            self.note("returned", name, turn, os.getpid())
        await rollout.complete()

    def main(self):
        async def main():
            async with open_async_job("agents", url=self.url, store=self.folder / "store") as job:
                await asyncio.gather(*(self.agent(job, f"agent-{number}") for number in range(AGENTS)))
                return [len(each.results) for each in await job.run.read(await job.run.completed())]

        return asyncio.run(main())


def test_agents_whose_tools_never_answer_the_same_repeat_only_a_tool_that_was_running(url, sql, tmp_path):
    def notes(what):
        lines = (tmp_path / "work").read_text().split("\n")[:-1] if (tmp_path / "work").exists() else []
        return [tuple(note[1:]) for note in map(json.loads, lines) if note[0] == what]

    for kill_after in (80, 160, 240):
        agents = Puppet(Agents, url, tmp_path)
        try:
            agents.ask("main")
            wait_until(lambda: len(notes("ran")) >= kill_after, interval=0.005)  # noqa: B023
        finally:
            agents.kill()
        assert agents.process.exitcode == -signal.SIGKILL
    interrupted = Counter((name, turn) for name, turn, _ in set(notes("ran")) - set(notes("returned")))
    agents = Puppet(Agents, url, tmp_path)
    try:
        assert agents.main() == [TURNS] * AGENTS
    finally:
        agents.kill()
    runs = Counter((name, turn) for name, turn, _ in notes("ran"))
    assert len(runs) == AGENTS * TURNS < runs.total()
    assert [tool for tool, times in runs.items() if times > 1 + interrupted[tool]] == []
    assert sql.execute("SELECT code FROM ledger.refusals").fetchall() == []
