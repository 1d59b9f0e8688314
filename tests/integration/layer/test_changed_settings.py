"""A restart of the same code with another setting, which only a stored function reads."""

import functools
import os
import time
from argparse import Namespace
from dataclasses import dataclass
from typing import NamedTuple

import pytest

from prefix_ledger.client.restore.settings import Settings
from tests.integration.layer.test_episodes import play, turn
from tests.support.job import PROMPT

LIMIT = 0


@dataclass(slots=True)
class Config:
    scale: int
    resume: float


class Row(NamedTuple):
    scale: int
    resume: float


class Tool:
    def __init__(self, scale):
        self.config, self.calls, self.cache, self.started = Config(scale, time.time()), 0, {}, time.time()

    @property
    def factor(self):
        return self.config.scale

    def __call__(self):
        self.calls += 1
        return self.cache.setdefault("any", self.factor)

    def use(self):
        return self()


def limited():
    return LIMIT


def from_the_module(scale, patch):
    patch.setitem(globals(), "LIMIT", scale)
    return lambda: limited()


def from_the_environment(scale, patch):
    patch.setenv("TOOL_SCALE", str(scale))
    return lambda: int(os.environ["TOOL_SCALE"])


def reading(holder):
    return lambda: holder.scale


def looking_up(table):
    return lambda: table["scale"]


def calling(function):
    return lambda: function()


def one():
    return 1


def two():
    return 2


def edited(scale, _):
    exec(f"def tool(): return {scale}", module := {})
    return module["tool"]


WAYS = {
    "code": edited,
    "closure": lambda scale, _: lambda: scale,
    "default": lambda scale, _: lambda value=scale: value,
    "partial": lambda scale, _: functools.partial(abs, scale),
    "list": lambda scale, _: functools.partial(sum, [0, scale]),
    "arguments": lambda scale, _: reading(Namespace(scale=scale, resume=time.time())),
    "slots": lambda scale, _: reading(Config(scale, time.time())),
    "named tuple": lambda scale, _: reading(Row(scale, time.time())),
    "table": lambda scale, _: looking_up({"scale": scale, "resume": time.time()}),
    "object": lambda scale, _: Tool(scale),
    "method": lambda scale, _: Tool(scale).use,
    "decorated": lambda scale, _: functools.cache(lambda: scale),
    "choice": lambda scale, _: calling(one if scale == 1 else two),
    "module": from_the_module,
    "environment": from_the_environment,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_setting_counts_and_neither_a_state_nor_what_is_not_read(way, monkeypatch):
    function = WAYS[way](1, monkeypatch)
    settings = Settings(function, set())
    for _ in range(2):
        settings.note_before_the_call()
        assert function() == 1
        record = settings.record_after_the_call()
    assert Settings(WAYS[way](1, monkeypatch), set()).changed_from(record) == []
    assert Settings(WAYS[way](2, monkeypatch), set()).changed_from(record) != []


@pytest.mark.parametrize("has_state", [False, True])
def test_a_tool_runs_again_only_under_another_setting(learner, has_state):
    def life(scale):
        tool = Tool(scale)

        def agent(episode):
            turn(episode)
            answers = [episode.tool(tool, has_state=has_state) for _ in range(2)]
            return answers, turn(episode, [*PROMPT, *answers], token=scale)

        return play(learner, agent), tool.calls

    assert [life(scale) for scale in (1, 1, 2, 2)] == [
        (([1, 1], [1]), 2),
        (([1, 1], [1]), 0),
        (([2, 2], [2]), 2),
        (([2, 2], [2]), 0),
    ]


def test_a_reward_under_another_setting_ends_the_redo_only_if_it_differs(learner, caplog):
    def life(cap, **options):
        scored = []
        return learner.life(3, training={"reward": lambda step: scored.append(step) or min(cap, 2)}, **options), scored

    every = [0, 1, 2]
    assert [life(2), life(2), life(3), life(3), life(1)] == [
        (every, every),
        ([], []),
        ([], every),
        ([], []),
        ([1, 2], every),
    ]
    assert "because 'cap' has changed" in caplog.text
    life(2, fingerprint="mine")
    assert life(1, fingerprint="mine") == ([], [])


def test_within_a_launch_a_function_runs_once(learner):
    with learner.open() as job:
        for value in (1, 2):
            rollout = job.rollout("a")
            assert rollout.once("tool", lambda value=value: value) == 1
            rollout.suspend()
