"""From a store's URL to the class that serves it."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable
from contextlib import closing
from pkgutil import resolve_name
from urllib.parse import quote, unquote_to_bytes

from prefix_ledger.core.errors import UsageError
from prefix_ledger.core.fields import may_hold_credential
from prefix_ledger.stores.base import Store, stays_inside
from prefix_ledger.stores.run_folder import RunFolder

ENTRY_POINT_GROUP = "prefix_ledger.stores"
STORE_MAP = "PREFIX_LEDGER_STORE_MAP"

_S3 = ("prefix_ledger.stores.s3.store:S3Store", "s3")
_BUILT_IN = {  # scheme: class, and the extra that it needs
    "file": ("prefix_ledger.stores.directory:DirectoryStore", None),
    "s3": _S3,
    "gs": _S3,
    "az": _S3,
    "tq": ("prefix_ledger.stores.transferqueue.store:TransferQueueStore", "transferqueue"),
}
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)


def store_url(location: str | os.PathLike[str]) -> str:
    """The URL to record for a store given as a URL or a path. No error repeats it, as it may hold a secret."""
    text = os.fspath(location)
    if not text.strip() or "\0" in text:
        raise UsageError("A store is a path or a URL such as s3://bucket/prefix, and this one is empty or holds NUL")
    match = _URL.fullmatch(text.lstrip())
    if match is None:
        # Path("s3://bucket") drops a slash, and must not become a local folder named "s3:".
        if "://" in text or text.lower().startswith(tuple(f"{scheme}:/" for scheme in _BUILT_IN)):
            raise UsageError("The store looks like a URL but is not one: give it as text, in the form scheme://place")
        return _file_url(os.path.abspath(os.path.expanduser(text)))
    scheme, rest = match[1].lower(), match[2]
    if scheme == "file":
        return _file_url(file_path(f"file://{rest}"))
    if may_hold_credential(text):
        raise UsageError("A store's URL is recorded in the ledger, so it may hold no credentials: use the environment")
    if scheme not in _BUILT_IN and scheme not in _plugins():
        known = ", ".join(sorted({*_BUILT_IN, *_plugins()}))
        raise UsageError(f"No store is installed for {scheme}:// URLs; there are {known}")
    if _BUILT_IN.get(scheme) == _S3:
        rest = rest.rstrip("/")
        if not stays_inside(rest) or not rest.isprintable() or re.search(r"[?#]|^[^/]*[:\s]", rest):
            raise UsageError(f"The URL must be {scheme}://bucket/prefix; endpoint and options go in the environment")
    return f"{scheme}://{rest}"


def file_path(url: str) -> str:
    """The folder that a file:// URL means."""
    host, slash, path = url.removeprefix("file://").partition("/")
    decoded = os.fsdecode(unquote_to_bytes(os.fsencode(path)))
    if host not in ("", "localhost") or not slash or "\0" in decoded:
        raise UsageError("A file URL has three slashes and an absolute path, as in file:///data/prefixes")
    return os.path.normpath("/" + decoded.lstrip("/"))


def _file_url(path: str) -> str:
    return "file:///" + quote(os.fsencode(path.lstrip("/")))


def located(url: str | os.PathLike[str]) -> str:
    """Where this process finds the store that was recorded as `url`. The longest entry of the map decides."""
    place, moves = _as_prefix(url), _store_map()
    old = max(filter(place.startswith, moves), key=len, default=None)
    return store_url(url if old is None else moves[old] + place.removeprefix(old))


def _as_prefix(location: str | os.PathLike[str]) -> str:
    """A path or another URL, ending in a slash. Unlike file:// URLs, neither has its characters quoted."""
    url = store_url(location)
    return (file_path(url) if url.startswith("file://") else url).removesuffix("/") + "/"


def _store_map() -> dict[str, str]:
    try:
        moves = json.loads(os.environ.get(STORE_MAP) or "{}")
    except ValueError:
        moves = None
    if not (isinstance(moves, dict) and all(map(_is_absolute, [*moves, *moves.values()]))):
        raise UsageError(f'{STORE_MAP} must be a JSON object of absolute paths or URLs, such as {{"/old": "/new"}}')
    return {_as_prefix(old): _as_prefix(new) for old, new in moves.items()}


def _is_absolute(place: object) -> bool:
    return isinstance(place, str) and (place.startswith("/") or "://" in place)


def open_store(url: str | os.PathLike[str], run: str) -> Store:
    """The folder of `run` in the store at `url`. Opening creates nothing."""
    if "/" in run or not stays_inside(run):
        raise UsageError(f"{run!r} is not a run's name")
    url = located(url)
    return _store_class(url.partition(":")[0])(url, run)


def open_folder(url: str | os.PathLike[str], run: str) -> closing[RunFolder]:
    """The same with its packs and its marker file, for a `with` block that closes the store."""
    return closing(RunFolder(open_store(url, run)))


def _plugins() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {point.name.lower(): f"{point.module}:{point.attr}" for point in entry_points(group=ENTRY_POINT_GROUP)}


def _store_class(scheme: str) -> Callable[[str, str], Store]:
    target, extra = _BUILT_IN.get(scheme) or (_plugins()[scheme], None)
    try:
        factory: Callable[[str, str], Store] = resolve_name(target)
    except (ImportError, AttributeError) as error:
        advice = f". Install the extra `{extra}`: pip install '.[{extra}]' in prefix-ledger's folder" if extra else ""
        raise UsageError(f"The store for {scheme}:// URLs could not be loaded ({error}){advice}") from error
    return factory
