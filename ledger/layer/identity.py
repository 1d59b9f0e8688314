"""Telling whether a function, a file or a data set is the one that an earlier launch had.

Each is reduced to a digest, which may go into the ledger's log in place of the user's text.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import json
import re
import sys
import uuid
from pathlib import Path
from typing import Any

from prefix_ledger.client.restore.own_code import is_own_file
from prefix_ledger.client.restore.settings import Settings as Settings
from prefix_ledger.client.restore.settings import surroundings as surroundings
from prefix_ledger.client.restore.settings import unchanged as unchanged

_SAMPLED_ROWS = 1024
_SAMPLED_WEIGHTS = 1024  # of each tensor
_PIECES, _PIECE_BYTES = 64, 16384  # of each file: all of a source file, and a sample of weights


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, default=_plain).encode()).hexdigest()[:16]


def _plain(value: Any) -> object:
    """For what a row of data may hold besides JSON, such as an array, an image or a date."""
    if isinstance(value, set | frozenset):
        return sorted(map(digest, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "tobytes"):
        return hashlib.sha256(value.tobytes()).hexdigest()
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))


def _is_a(value: object, library: str, kind: str) -> bool:
    """A library that the program has not loaded cannot have made the value, and may not be installed."""
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], kind))


def of_data(dataset: Any) -> str:
    """Of a `datasets.Dataset`. A sample will do, since each row is compared in full when it is drawn."""
    if not _is_a(dataset, "datasets", "Dataset"):
        return "stream"
    rows = range(0, len(dataset), len(dataset) // _SAMPLED_ROWS + 1)
    return digest(len(dataset), dataset.with_format("arrow")[list(rows)].to_pylist())


def of_file(path: Path) -> str:
    """Of what a file holds, or the files of a folder. Where they lie says nothing about them."""
    if path.is_dir():
        return digest([(file.name, of_file(file)) for file in sorted(path.iterdir()) if file.is_file()])
    size = path.stat().st_size
    hashed = hashlib.sha256(str(size).encode())
    with path.open("rb") as opened:
        for offset in range(0, size, max(size // _PIECES, _PIECE_BYTES)):
            opened.seek(offset)
            hashed.update(opened.read(_PIECE_BYTES))
    return hashed.hexdigest()[:16]


def of_model(model: Any) -> str:
    """Of a torch module: its shapes, its settings and a sample of its weights."""
    hashed = hashlib.sha256()
    for name, parameter in model.named_parameters():
        shape = (0,) if hasattr(parameter, "ds_tensor") else tuple(parameter.shape)  # ZeRO-3's changes when it is used
        hashed.update(f"{name} {shape} {parameter.dtype} {parameter.requires_grad}".encode())
        # DeepSpeed and FSDP leave each process only its own part of a parameter.
        part = getattr(parameter, "ds_tensor", getattr(parameter, "_local_tensor", parameter)).detach().flatten()
        if not part.is_meta:
            hashed.update(part[:: len(part) // _SAMPLED_WEIGHTS + 1].float().cpu().numpy().tobytes())
    adapters = [config.to_dict() for config in getattr(model, "peft_config", {}).values()]
    # The `config` of DeepSpeed's wrapper is its own, and a dict.
    config = model.config.to_dict() if hasattr(getattr(model, "config", None), "to_dict") else {}
    # Training changes these, and where the files lie says nothing about the model.
    kept = {name: value for name, value in config.items() if not re.match(r"_|use_cache|.*_token_id|architec", name)}
    return digest(hashed.hexdigest(), kept, [{**each, "base_model_name_or_path": None} for each in adapters])


def of_code(function: object) -> str:
    """Of a callable's source, the plain values that it was made with, and the functions of its module that it names."""
    return digest(_describe(function, set(), whole=False))


def of_function(function: object) -> str:
    """As `of_code`, with all else that it holds or names in the program's own modules. So a state changes it."""
    return digest(_describe(function, set(), whole=True))


def _describe(value: Any, seen: set[int], whole: bool) -> object:
    again = functools.partial(_describe, seen=seen, whole=whole)
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list | tuple):
        return list(map(again, value))
    if isinstance(value, dict):
        return [(key, again(item)) for key, item in value.items()]
    if not callable(value):
        return _hashed(value) if whole and not inspect.ismodule(value) else None
    if id(value) in seen:
        return None
    seen.add(id(value))
    if _is_a(value, "torch.nn", "Module"):
        return of_model(value)
    if isinstance(value, functools.partial):
        return again([value.func, value.args, value.keywords])
    if inspect.ismethod(value):
        return again([value.__func__, type(value.__self__), getattr(value.__self__, "__dict__", None)])
    if inspect.isclass(value):
        return again([method for _, method in inspect.getmembers(value, inspect.isfunction)])
    if not inspect.isfunction(value):
        return again([type(value), getattr(value, "__dict__", None)])
    names = _names(value.__code__)
    named = [value.__globals__.get(name) for name in names]
    if whole and is_own_file(value.__code__.co_filename):
        modules = [each for each in named if inspect.ismodule(each) and is_own_file(vars(each).get("__file__"))]
        named += [vars(module).get(name) for module in modules for name in names]
    else:
        named = [each for each in named if callable(each) and getattr(each, "__module__", None) == value.__module__]
    made_with = [inspect.getclosurevars(value).nonlocals, value.__defaults__, value.__kwdefaults__]
    return _source(value.__code__), again([*made_with, named])


def _hashed(value: object) -> str:
    if isinstance(value, Path):
        return str(value)
    try:
        from datasets.fingerprint import Hasher

        return str(Hasher.hash(value))
    except ImportError:  # nothing shows that it is the same object, so it never passes for that
        return uuid.uuid4().hex
    except Exception:  # a connection or a lock, say, which pickling refuses in any number of ways
        return type(value).__qualname__


def _inner(code: Any) -> list[Any]:
    return [each for each in code.co_consts if inspect.iscode(each)]


def _names(code: Any) -> list[str]:
    return [*code.co_names, *(name for inner in _inner(code) for name in _names(inner))]


def _source(code: Any) -> object:
    try:
        return inspect.getsource(code)
    except OSError:  # typed at a prompt, or made by `exec`
        constants = [each for each in code.co_consts if not inspect.iscode(each)]
        return code.co_code, code.co_names, constants, [_source(inner) for inner in _inner(code)]
