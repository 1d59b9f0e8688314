"""A store in S3 or a server that speaks it, through obstore. gs:// and az:// take the same path, untested."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, ClassVar

from obstore import store as backends
from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError

from prefix_ledger.core.errors import PayloadError, PayloadMissing, StoreUnreachable, UsageError
from prefix_ledger.runtime.threads import in_parallel
from prefix_ledger.stores.base import Entry, Range, Store, stays_inside
from prefix_ledger.stores.s3.settings import bucket_region, s3_settings

if TYPE_CHECKING:
    from obstore.store import RetryConfig

_Backend = backends.S3Store | backends.GCSStore | backends.AzureStore

_PAGE = 1000  # S3's limit for a listing and for a bulk delete
_PARALLEL_REQUESTS = 16
# Long enough for throttling or a dropped connection. An outage is for the caller to wait out, with its tokens kept.
_RETRIES: RetryConfig = {
    "max_retries": 5,
    "retry_timeout": timedelta(seconds=30),
    "backoff": {"init_backoff": timedelta(milliseconds=100), "max_backoff": timedelta(seconds=2), "base": 2},
}
_WRONG_REGION = "the server answered 301, so the bucket is in another region. Set AWS_REGION"
_FAILURES = (BaseError, OSError, ValueError)


class S3Store(Store):
    merge_gap = 1024 * 1024
    _first_user: ClassVar[int | None] = None

    def __init__(self, url: str, run: str) -> None:
        self._url = f"{url}/{run}"
        self._connections: dict[bool, _Backend] = {}

    def __str__(self) -> str:
        return self._url

    @property
    def _backend(self) -> _Backend:
        return self._connected(bulk_delete=True)

    def _connected(self, *, bulk_delete: bool) -> _Backend:
        S3Store._first_user = S3Store._first_user or os.getpid()
        if S3Store._first_user != os.getpid():  # obstore's threads did not come along, so a request would hang.
            raise UsageError(
                "This process was forked after its parent had used an object store, and cannot use one itself. "
                "Start workers with multiprocessing's 'spawn' or 'forkserver' method"
            )
        connections = self._connections
        if bulk_delete not in connections:
            connections[bulk_delete] = _connect(self._url, bulk_delete)
        return connections[bulk_delete]

    def close(self) -> None:
        if S3Store._first_user == os.getpid():
            self._connections = {}

    def put(self, name: str, data: bytes) -> bool:
        if not stays_inside(name):
            raise StoreUnreachable(f"{name!r} is not within {self}")
        with self._reporting("write to"):
            try:
                self._backend.put(name, data, mode="create", use_multipart=False)
            except (AlreadyExistsError, PreconditionError):
                # A put whose answer was lost is sent again, and then meets its own object.
                held = self._read_one(Range(name, 0, len(data) + 1))
                if isinstance(held, PayloadError):
                    raise StoreUnreachable(f"Another write of {name!r} to {self} is still under way") from None
                return held == data
        return True

    def read(self, ranges: Sequence[Range]) -> Sequence[bytes | PayloadError]:
        with self._reporting("read from"):
            return in_parallel(self._read_one, ranges, _PARALLEL_REQUESTS)

    def _read_one(self, wanted: Range) -> bytes | PayloadError:
        name, start, end = wanted
        missing = PayloadMissing(f"The store has no {name!r}")
        if not stays_inside(name):
            return missing
        if end is not None and end <= start:
            return missing if self._size(name) is None else b""
        try:
            if start == 0 and end is None:
                return bytes(self._backend.get(name).bytes())
            return bytes(self._backend.get(name, options={"range": (start, end or 2**62)}).bytes())
        except _FAILURES as error:
            if _means_absent(error):
                return missing
            if _status(error) == "416":  # The range starts at or past the object's end.
                return b""
            raise

    def sizes(self, names: Sequence[str]) -> dict[str, int]:
        with self._reporting("read from"):
            sizes = in_parallel(self._size, names, _PARALLEL_REQUESTS)
        return {name: size for name, size in zip(names, sizes, strict=True) if size is not None}

    def _size(self, name: str) -> int | None:
        try:
            return self._backend.head(name)["size"] if stays_inside(name) else None
        except FileNotFoundError:
            return None

    def list(self) -> Iterator[Entry]:
        return self._list(None)

    def list_folder(self, path: str) -> Iterator[Entry]:
        return self._list(path) if stays_inside(path) else iter(())

    def _list(self, path: str | None) -> Iterator[Entry]:
        with self._reporting("list"):
            for page in self._backend.list(path, chunk_size=_PAGE):
                # A console's "create folder" leaves an object whose name is the folder's own.
                yield from (Entry(found["path"], found["size"]) for found in page if stays_inside(found["path"]))

    def delete(self, names: Sequence[str]) -> dict[str, str]:
        failed = {name: "the path leads out of the run's folder" for name in names if not stays_inside(name)}
        inside = [name for name in names if name not in failed]
        for first in range(0, len(inside), _PAGE):
            page = inside[first : first + _PAGE]
            if (reason := self._try_delete(page)) is None:
                continue
            try:
                self.sizes(page[:1])
            except StoreUnreachable:  # Asking name by name would only wait out the same retries each time.
                return failed | dict.fromkeys(inside[first:], reason)
            # obstore tells of a bulk delete's first failure only, and some servers have no bulk delete at all.
            self._connected(bulk_delete=False)  # once, and not in each thread
            reasons = in_parallel(self._try_delete, page, _PARALLEL_REQUESTS)
            failed.update((name, why) for name, why in zip(page, reasons, strict=True) if why is not None)
        return failed

    def _try_delete(self, names: str | Sequence[str]) -> str | None:
        try:
            self._connected(bulk_delete=not isinstance(names, str)).delete(names)
        except UsageError:
            raise
        except StoreUnreachable as error:
            return str(error)
        except _FAILURES as error:
            # GCS and Azure call a missing name an error, and it may hide others in the same request.
            return None if isinstance(names, str) and _means_absent(error) else _reason(error)
        return None

    @contextmanager
    def _reporting(self, verb: str) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except _FAILURES as error:
            reason = _reason(error)
            if reason == _WRONG_REGION and (region := bucket_region(self._url.split("/")[2])):
                reason += f" to {region}"
            raise StoreUnreachable(f"Could not {verb} the store at {self}: {reason}") from None


def _status(error: Exception) -> str | None:
    match = re.search(r"status code: (\d{3})", str(error))
    return match[1] if match else None


def _code(error: Exception) -> str | None:
    match = re.search(r"(?:<Code>|\(code: )(\w+)", str(error))
    return match[1] if match else None


def _means_absent(error: Exception) -> bool:
    return isinstance(error, FileNotFoundError) and _code(error) not in ("NoSuchBucket", "ContainerNotFound")


def _reason(error: Exception) -> str:
    """Never the server's own words: S3 echoes a rejected request, session token and all."""
    if "redirect without LOCATION" in str(error):
        return _WRONG_REGION
    if facts := " ".join(filter(None, (_status(error), _code(error)))):
        return f"the server answered {facts}"
    if "credential" in str(error).lower() or "/latest/api/token" in str(error):
        return "no credentials could be had"
    if cause := re.search(r"Connection refused|Connection reset|dns error|[Tt]imed ?[Oo]ut|[Cc]ertificate", str(error)):
        return f"the request failed ({cause[0].lower()})"
    return f"the request failed ({type(error).__name__})"


def _connect(url: str, bulk_delete: bool) -> _Backend:
    scheme, _, place = url.partition("://")
    bucket, _, prefix = place.partition("/")
    try:
        if scheme == "gs":
            return backends.GCSStore(bucket, prefix=prefix, retry_config=_RETRIES)
        if scheme == "az":
            return backends.AzureStore(bucket, prefix=prefix, retry_config=_RETRIES)
        settings = s3_settings(bucket)
        if not bulk_delete:
            settings["config"]["disable_bulk_delete"] = True
        return backends.S3Store(bucket, prefix=prefix, retry_config=_RETRIES, **settings)
    except BaseError:
        raise UsageError(f"The environment's settings for {scheme}:// stores are incomplete or malformed") from None
