"""The settings that a function of the program reads, so that a restart with other ones does not reuse its results.

The default fingerprint is the program's code, and an argument or a configuration file leaves that as it was. So each
result also records the plain values that its function can reach by name: variables of its closure and its module,
defaults, and the attributes, keys, environment variables and files that its code mentions.
"""

from __future__ import annotations

import hashlib
import inspect
import os
import re
import sys
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from itertools import islice, product
from numbers import Number
from pathlib import PurePath
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

from prefix_ledger.client.restore.named_files import looks_like_a_file, named_files
from prefix_ledger.client.restore.own_code import is_own_file

_MOST_ITEMS = 64  # of one list or table, which may be a whole data set
_MOST_VALUES = 4096  # of one such list with all that it holds, and of the values outside any list
_MOST_DEPTH = 16
_MOST_RECORDED = 100  # they go into the log with each result
_FILE = "the file "
_PLAIN = (str, bytes, Number, PurePath, Enum, type(None))
_NAMESPACES = (Namespace, SimpleNamespace)
_READ_EVERY_FIELD = {"asdict", "astuple", "model_dump", "vars", "__dict__"}
# The system chooses these anew at each launch: the name of a temporary file, and a free port of this machine.
_FIRST_FREE_PORT = 32768
_TEMPORARY_FILE = re.compile(re.escape(os.environ.get("TMPDIR", "/tmp").rstrip("/")) + r"/tmp[a-z0-9_]{8}\b")
_LOCAL_PORT = re.compile(r"(?:localhost|127\.0\.0\.1):(\d{5})\b")


class Settings:
    """Those of one function. `state` is shared by a shard's functions, and has the names that any of them has changed.

    A value that a call changes, such as a counter or a cache, is no setting. A restart skips the calls that changed it,
    and must not run a tool again for that.
    """

    def __init__(self, function: object, state: set[str]) -> None:
        self._function, self._state = function, state
        self._before: dict[str, str] = {}

    def changed_from(self, record: Mapping[str, str]) -> list[str]:
        """Names that only one side has do not count, so that any other function can ask for a stored result."""
        now = _reachable(self._function)
        return [_variable(name) for name, value in now.items() if record.get(_short(name), value) != value]

    def note_before_the_call(self) -> None:
        self._before = _reachable(self._function)

    def record_after_the_call(self) -> dict[str, str]:
        """It has only digests, since a name or a value may be a prompt."""
        before, after = self._before, _reachable(self._function)
        self._state.update(_variable(name) for name, _ in before.items() ^ after.items())
        settings = ((_short(name), value) for name, value in before.items() if _variable(name) not in self._state)
        return dict(islice(settings, _MOST_RECORDED))


def _short(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:8]


def surroundings(function: object) -> dict[str, str]:
    """Digests of the environment variables and the files that it names, which no hash of the function itself has."""
    walk = _walked(function)
    return {_short(name): _short(walk.found.get(name)) for name in sorted(walk.outside)}


def unchanged(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str]:
    """What a call has left as it was. A file that it writes, such as a log, is none of its inputs."""
    return {name: value for name, value in before.items() if after.get(name) == value}


def _reachable(function: object) -> dict[str, str]:
    walk = _walked(function)
    # A record has room for only the first, so the files that exist lead.
    in_order = sorted(walk.found, key=lambda name: not (name.startswith(_FILE) and walk.found[name]))
    return {name: _short(walk.found[name]) for name in in_order}


def _walked(function: object) -> _Walk:
    """Each function that is found mentions more names, so it walks until there are no more."""
    mentioned: set[str] = set()
    while True:
        known, walk = len(mentioned), _Walk(mentioned)
        walk.describe(function, 0)
        if len(mentioned) == known:
            walk.look_up_keys()
            walk.look_at_files()
            return walk


@lru_cache(1024)
def _mentioned_in(code: CodeType) -> frozenset[str]:
    inner = (_mentioned_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(code.co_names).union((each for each in code.co_consts if isinstance(each, str)), *inner)


@lru_cache(1024)
def _texts_in(constant: object) -> frozenset[str]:
    if isinstance(constant, CodeType):
        return _texts_in(constant.co_consts)
    if isinstance(constant, tuple | frozenset):
        return frozenset().union(*map(_texts_in, constant))
    return frozenset([constant] if isinstance(constant, str) else ())


@lru_cache(1024)
def _digest_of(code: CodeType) -> str:
    constants = [
        _digest_of(each) if isinstance(each, CodeType) else sorted(map(repr, each)) if type(each) is frozenset else each
        for each in code.co_consts
    ]
    return _short((code.co_code, code.co_names, constants))


def _is_of_this_launch(name: str, value: object) -> bool:
    """Says whether it is the time of day, the process's id or a free port, which differ with nothing changed."""
    if isinstance(value, float):
        return abs(value - time.time()) < 24 * 3600
    word = name.lower().rpartition("_")[2]
    return isinstance(value, int) and (
        (word == "pid" and value == os.getpid()) or (word == "port" and value >= _FIRST_FREE_PORT)
    )


def _without_what_is_of_this_launch(text: str) -> str:
    return _LOCAL_PORT.sub(lambda at: at[0] if int(at[1]) < _FIRST_FREE_PORT else "", _TEMPORARY_FILE.sub("", text))


def _variable(name: str) -> str:
    """An item that a call changes makes its whole table a state, or a cache would leave a name for each of its keys."""
    return name.partition("[")[0]


def _row(item: object) -> object:
    """A row's fields would otherwise be found under names that all the rows share."""
    return list(islice(item.items(), _MOST_ITEMS)) if isinstance(item, dict) else item


def _is_array(value: object) -> bool:
    """NumPy is slow to import, and a program that has an array has imported it."""
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def _is_seen_in_part(table: Any) -> bool:
    if isinstance(table, list | tuple):
        return len(table) > _MOST_ITEMS
    return isinstance(table, dict) or (_is_array(table) and table.size > _MOST_ITEMS)


class _Walk:
    def __init__(self, mentioned: set[str]) -> None:
        self._mentioned = mentioned
        self._seen: set[int] = set()
        self._values = 0
        self._in_a_list = False
        self._tables: list[tuple[str, Any]] = []
        self._keys: dict[str | int, None] = {}
        self._texts: set[str] = set()  # any may be a path, or a part of one
        self._sources: set[str] = set()  # each `__file__`, which is compared as code and so without its comments
        self.outside: set[str] = set()  # the names in `found` of environment variables and files
        self.found: defaultdict[str, list[object]] = defaultdict(list)

    def describe(self, value: Any, depth: int) -> object:
        """What is plain in the value, or None. What it holds under a name goes into `found` instead."""
        self._values += 1
        if isinstance(value, str | PurePath):
            if not self._in_a_list or looks_like_a_file(str(value)):
                self._texts.add(str(value))
            return _without_what_is_of_this_launch(repr(value))
        if isinstance(value, re.Pattern):  # its repr has only the start
            return value.pattern, value.flags
        if isinstance(value, _PLAIN):
            return repr(value)
        if self._values > _MOST_VALUES or depth > _MOST_DEPTH:
            return None
        if isinstance(value, set | frozenset):
            members = value.copy() if len(value) <= _MOST_VALUES else ()  # it has no order in which to take a part
            return len(value), sorted(repr(each) for each in members if isinstance(each, _PLAIN))
        if _is_array(value):
            return value.shape, self._describe_items(value.flat[:_MOST_ITEMS].tolist(), depth)
        if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
            return len(value), self._describe_items(value[:_MOST_ITEMS], depth)
        if isinstance(value, dict) and value.keys().isdisjoint(self._mentioned):
            return len(value), self._describe_items(list(islice(value.items(), _MOST_ITEMS)), depth)
        if id(value) not in self._seen:
            self._seen.add(id(value))
            in_a_list = self._in_a_list
            self._in_a_list = in_a_list and not callable(value)  # a list of reward functions is no data set
            for name, held in self._held_by(value):
                self._note(name, held, depth + 1)
            self._in_a_list = in_a_list
        # Which function a variable holds is a setting too.
        is_function = inspect.isfunction(value) or inspect.ismethod(value) or inspect.isbuiltin(value)
        return (value.__module__, value.__qualname__) if is_function else None

    def _describe_items(self, items: Iterable[object], depth: int) -> list[object]:
        """A data set has a budget of its own, or it would hide the settings that come after it."""
        if self._in_a_list:
            return [self.describe(each, depth + 1) for each in items]
        outside, self._values, self._in_a_list = self._values, 0, True
        described = self._describe_items(items, depth)
        self._values, self._in_a_list = outside, False
        return described

    def _note(self, name: str, value: Any, depth: int) -> None:
        if _is_of_this_launch(name, value):
            return
        if (described := self.describe(value, depth)) is not None:
            self.found[name].append(described)
        if self._in_a_list:
            return
        if name == "__file__" and isinstance(value, str):
            self._sources.add(value)
            self._texts.add(os.path.dirname(value))
        if isinstance(value, str | int):
            self._keys[value] = None
        elif _is_seen_in_part(value):
            self._tables.append((name, value))

    def look_up_keys(self) -> None:
        """Any variable may be a key, as in `answers[index]`, and so reach an item that the walk has passed over."""
        environment = [("environ", dict(os.environ))] if self._mentioned & {"environ", "getenv"} else []
        for (name, table), key in product(self._tables + environment, self._keys):
            has_it = key in table if isinstance(table, dict) else type(key) is int and 0 <= key < len(table)
            if has_it:
                self.found[item := f"{name}[{_short(key)}]"].append(self._describe_items([_row(table[key])], 0))
                self.outside.update([item] if name == "environ" else ())

    def look_at_files(self) -> None:
        for path, contents in named_files(self._texts - self._sources, self._mentioned):
            self.found[_FILE + path] = list(contents)
            self.outside.add(_FILE + path)

    def _held_by(self, value: Any) -> Iterator[tuple[str, object]]:
        if isinstance(value, partial):
            yield from [("the function", value.func), *value.keywords.items()]
            yield from (("its arguments", each) for each in value.args)
        elif inspect.ismethod(value):
            yield from [("the method", value.__func__), ("self", value.__self__)]
        elif isinstance(value, property | classmethod | staticmethod):
            yield "the method", value.fget if isinstance(value, property) else value.__func__
        elif inspect.isfunction(value) and is_own_file(value.__code__.co_filename):
            yield from self._variables_of(value)
        elif not isinstance(value, ModuleType) or is_own_file(vars(value).get("__file__")):
            yield from self._members_of(value)

    def _variables_of(self, function: Any) -> Iterator[tuple[str, object]]:
        code = function.__code__
        self._mentioned |= (names := _mentioned_in(code))
        self._texts |= _texts_in(code.co_consts)
        # A worker may be another program than the one whose code is the fingerprint. Lambdas all have one name.
        if code.co_name != "<lambda>":
            yield f"the code of {code.co_qualname}", _digest_of(code)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                if name != "__class__":  # `super()` has that, and makes no new object of it
                    yield name, cell.cell_contents
        parameters = code.co_varnames[: code.co_argcount]
        yield from zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False)
        yield from (function.__kwdefaults__ or {}).items()
        yield from ((name, function.__globals__[name]) for name in sorted(names) if name in function.__globals__)
        if names & {"environ", "getenv"}:
            self.outside.update(variables := sorted(filter(str.isidentifier, names)))
            yield from ((name, os.environ.get(name)) for name in variables)
        if "argv" in names:
            yield "argv", sys.argv[1:]

    def _members_of(self, value: Any) -> Iterator[tuple[str, object]]:
        """Only those that the code mentions. The arguments of a restart differ in others, such as `resume`."""
        wanted, kind = {*self._mentioned, "__call__", "__wrapped__"}, value if isinstance(value, type) else type(value)
        if kind.__module__.startswith("prefix_ledger.") or value is os.environ:
            return
        with suppress(Exception):  # a library's object may refuse to be read in any number of ways
            if value is kind:
                wanted |= {"__init__", "__post_init__"}
            elif self._mentioned & _READ_EVERY_FIELD and (_is_own_class(kind) or isinstance(value, _NAMESPACES)):
                wanted |= {*getattr(value, "__dict__", ()), *getattr(value, "__dataclass_fields__", ())}
            if isinstance(value, Mapping):
                keys = value.keys() if isinstance(value, dict) else set(islice(value, _MOST_VALUES))
                yield from ((key, value[key]) for key in sorted(keys & wanted))
            for holder in (value, *filter(_is_own_class, kind.__mro__)):
                members = getattr(holder, "__dict__", {})
                for name in sorted(members.keys() & wanted):
                    is_field = inspect.ismemberdescriptor(members[name]) or name in members.get("_fields", ())
                    yield name, getattr(value, name, None) if is_field else members[name]


def _is_own_class(kind: type) -> bool:
    return kind.__module__ == "__main__" or is_own_file(getattr(sys.modules.get(kind.__module__), "__file__", None))
