"""Digests of the program's own modules, which stand in for a fingerprint where the job gives none."""

from __future__ import annotations

import ast
import hashlib
import json
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import PathFinder
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

_MOST_BYTES = 40_000  # the digests are recorded as `meta`, which has a limit
_MOST_FILES = 2048
_LOADERS = {"import_module", "__import__", "spec_from_file_location", "SourceFileLoader", "run_path", "run_module"}
_LONGEST_NAME = 80
_INSTALLED = {"site-packages", "dist-packages"}


class _Source(NamedTuple):
    digest: str
    imports: list[tuple[int, str]]  # how many packages up each begins, and its name from there
    loads_by_name: bool


def module_digests() -> dict[str, str]:
    """By name. A module that the program imports only later, inside a function, is found from its `import`.

    Nothing shows which file a program will load by a name or a path that it works out, so then all beside it count.
    """
    digests: dict[str, str] = {}
    waiting = list(_loaded())
    seen = {name for name, _ in waiting}
    searched: set[Path] = set()
    while waiting:
        name, file = waiting.pop()
        is_own = file.endswith(".py") and is_own_file(file) and "prefix_ledger" not in (name, _package_of(name)[0])
        if not is_own or (source := _read(file)) is None:
            continue
        digests[name] = source.digest
        package = name.split(".") if file.endswith("__init__.py") else _package_of(name)
        if source.loads_by_name:
            searched.add(Path(file).resolve().parents[max(sum(map(bool, package)) - 1, 0)])
        for level, imported in source.imports:
            parts = [*(package[: len(package) - level + 1] if level else ()), *filter(None, imported.split("."))]
            for found in _not_yet_loaded(parts):
                if found[0] not in seen:
                    seen.add(found[0])
                    waiting.append(found)
    for folder in sorted(searched):
        for path in _sources_under(folder):
            if source := _read(str(path)):
                digests[f"the file {'.'.join(path.relative_to(folder).with_suffix('').parts)}"] = source.digest
    return _within_the_limit(digests)


def _sources_under(folder: Path) -> list[Path]:
    """The nearest first, in case the folder is a home or the like."""
    found: list[Path] = []
    folders = [folder]
    for inside in islice(folders, _MOST_FILES):
        with suppress(OSError):
            entries = sorted(each for each in inside.iterdir() if not each.name.startswith("."))
            if not (inside / "pyvenv.cfg").exists():
                found += (each for each in entries if each.suffix == ".py")
                folders += (each for each in entries if each.name not in _INSTALLED and each.is_dir())
    return found[:_MOST_FILES]


def _attributes(name: str) -> dict[str, object]:
    """Without touching the module, since a lazy one would import what it stands for."""
    module = sys.modules.get(name)
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def _loaded() -> Iterator[tuple[str, str]]:
    for name in list(sys.modules):
        if name != "__mp_main__" and isinstance(file := _attributes(name).get("__file__"), str):
            yield name, file


def _package_of(name: str) -> list[str]:
    return str(_attributes(name).get("__package__") or name.rpartition(".")[0]).split(".")


@lru_cache(maxsize=2 * _MOST_FILES)
def is_own_file(file: str | None) -> bool:
    """Whether it is the program's, and not Python's or a library's. This package is one even if run from its source."""
    if file is None or file.startswith("<frozen") or _INSTALLED.intersection(file.split(os.sep)):
        return False
    paths = sysconfig.get_paths()
    others = [paths["stdlib"], paths["scripts"], f"{site.getuserbase()}/bin", str(Path(__file__).parents[2])]
    return not any(Path(file).resolve().is_relative_to(Path(folder).resolve()) for folder in others)


def _not_yet_loaded(parts: list[str]) -> Iterator[tuple[str, str]]:
    """The modules along a dotted name, with their files. It imports nothing, as `find_spec` would for a parent."""
    folders: list[str] | None = None
    for depth in range(1, len(parts) + 1):
        name = ".".join(parts[:depth])
        if name in sys.modules:
            inside = _attributes(name).get("__path__")
        elif spec := PathFinder.find_spec(parts[depth - 1], folders):
            inside = spec.submodule_search_locations
            if spec.origin:
                yield name, spec.origin
        else:
            return
        if not hasattr(inside, "__iter__") or not (folders := list(inside)):
            return


def _read(file: str) -> _Source | None:
    try:
        return _parsed(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):  # then it is not what the program runs either
        return None


@lru_cache(maxsize=2 * _MOST_FILES)
def _parsed(text: bytes) -> _Source:
    """The syntax tree has no comments and no layout. Docstrings count, since a tool's goes into the prompt."""
    tree, imports, loads_by_name = ast.parse(text), [], False
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(0, each.name) for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports += [(node.level, f"{node.module or ''}.{each.name}") for each in node.names]
        elif isinstance(node, ast.Call):
            loads_by_name |= getattr(node.func, "attr", getattr(node.func, "id", None)) in _LOADERS
    return _Source(_digest(ast.unparse(tree)), imports, loads_by_name)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:12]


def _within_the_limit(digests: dict[str, str]) -> dict[str, str]:
    """A very large program gets a digest for each package, and at worst one for all."""
    depth = max((name.count(".") + 1 for name in digests), default=0)
    while True:
        groups: dict[str, list[str]] = {}
        for name in sorted(digests):
            group = ascii(".".join(name.split(".")[:depth]))[1:-1][:_LONGEST_NAME] or "the program"
            groups.setdefault(group, []).append(digests[name])
        if sum(len(json.dumps(group)) + 16 for group in groups) <= _MOST_BYTES:
            return {group: _digest("".join(each)) for group, each in groups.items()}
        depth -= 1
