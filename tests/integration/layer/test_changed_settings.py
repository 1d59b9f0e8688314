"""A restart of the same code with another setting, which only a stored function reads."""

import functools
import os
import re
import sys
import tempfile
import time
from argparse import Namespace
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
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


def from_a_named_variable(scale, patch, name="TOOL_SCALE"):
    patch.setenv(name, str(scale))
    return lambda: int(os.environ[name])


def from_the_command_line(scale, patch):
    patch.setattr(sys, "argv", ["train.py", str(scale)])
    return lambda: int(sys.argv[1])


class Limit:
    def __init__(self):
        self.value = LIMIT


class Limits:
    @staticmethod
    def highest():
        return LIMIT


def under_a_limit(function):
    return lambda scale, patch: from_the_module(scale, patch) and function


def item_of(table, key):
    return lambda: table[key]


def field_of(rows, index):
    return lambda: rows[index]["answer"]


def after_a_data_set(data, holder):
    return lambda: data[0][0] + holder.scale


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
    "variable of the environment by name": from_a_named_variable,
    "command line": from_the_command_line,
    "constructor": under_a_limit(lambda: Limit().value),
    "static method": under_a_limit(lambda: Limits.highest()),
    "array": lambda scale, _: functools.partial(sum, np.array([0, scale])),
    "pattern": lambda scale, _: lambda pattern=re.compile("|" * 300 + "(a)" * scale): pattern.groups,
    "all fields": lambda scale, _: functools.partial(lambda config: sum(asdict(config).values()), Config(scale, 0)),
    "late item": lambda scale, _: item_of([0] * 500 + [scale], 500),
    "late item of an array": lambda scale, _: item_of(np.array([0] * 500 + [scale]), 500),
    "late key": lambda scale, _: item_of(dict.fromkeys(range(500)) | {"last one": scale}, "last one"),
    "late item by an argument": lambda scale, _: functools.partial(list.__getitem__, [0] * 500 + [scale], 500),
    "late item in a list of functions": lambda scale, _: functools.partial(
        lambda functions: functions[0](), [item_of([0] * 500 + [scale], 500)]
    ),
    "late row": lambda scale, _: field_of([{"answer": 0}] * 500 + [{"answer": scale}], 500),
    "after a data set": lambda scale, _: after_a_data_set([[0] * 100] * 100, Namespace(scale=scale)),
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


def test_what_the_system_chooses_at_each_launch_is_no_setting(monkeypatch):
    def launch(pid, port, folder, file="answers"):
        monkeypatch.setattr(os, "getpid", lambda: pid)
        started, url, path = time.time(), f"http://127.0.0.1:{port}/v1", Path(tempfile.gettempdir(), folder, file)
        return Settings(lambda: (pid, port, started, url, path), set())

    first = launch(100, 40001, "tmpab_4cdef")
    first.note_before_the_call()
    record = first.record_after_the_call()
    assert launch(200, 51234, "tmp0123wxyz").changed_from(record) == []
    assert launch(200, 8001, "tmp0123wxyz", "others").changed_from(record) == ["path", "url"]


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


DATA = "in"
READERS = {
    "path": lambda: Path("in/deep/a.txt").read_text(),
    "f-string": lambda: np.genfromtxt(f"{DATA}/deep/a.txt"),
    "three parts": lambda: (Path(DATA) / "deep" / "a.txt").read_text(),
    "one of a list": functools.partial(lambda files: [Path(each).read_text() for each in files], ["in/deep/a.txt"]),
    "pattern": lambda: [each.read_text() for each in Path(DATA).glob("*/*.txt")],
    "ending": lambda task=1: Path(f"{DATA}/deep/{chr(96 + task)}.txt").read_text(),
    "listing": lambda: os.listdir("in/deep"),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_file_counts_when_it_is_made_edited_or_deleted(reader, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / DATA / "deep").mkdir(parents=True)
    file, settings = folder / "a.txt", Settings(READERS[reader], set())
    for change in (lambda: file.write_text("1"), lambda: file.write_text("22"), file.unlink):
        settings.note_before_the_call()
        record = settings.record_after_the_call()
        (tmp_path / "job.log").write_text(str(change))
        assert settings.changed_from(record) == []
        change()
        assert settings.changed_from(record) != []
