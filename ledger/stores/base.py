"""What a store must do. Subclass `Store`, and check the result with `prefix_ledger.stores.contract`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

from prefix_ledger.core.errors import PayloadError


class Range(NamedTuple):
    """An object's bytes from `start` up to `end`, or up to its last where `end` is None."""

    name: str
    start: int = 0
    end: int | None = None


class Entry(NamedTuple):
    name: str
    size: int


class Snapshots(ABC):
    """The saved copies of a store that is memory until saved, one for each checkpoint of one run."""

    @abstractmethod
    def save(self, checkpoint: int, launch: int) -> None:
        """Durably save all that the store holds, unless that is done. Raise if it is not what `launch` wrote to."""

    @abstractmethod
    def check(self, checkpoint: int | None) -> None:
        """Raise if `load` could not work. Change nothing: the previous launch may still be running."""

    @abstractmethod
    def load(self, checkpoint: int | None, launch: int) -> None:
        """Bring back the checkpoint's objects, or with None nothing, and from then on serve `launch`."""

    @abstractmethod
    def loaded(self) -> int | None:
        """The launch that the store's memory serves now."""

    @abstractmethod
    def checkpoints(self) -> set[int]:
        """Those that have a snapshot, or a part of one."""

    @abstractmethod
    def remove(self, checkpoint: int) -> None:
        """Delete the snapshot and any parts. It may be gone already."""


class Store(ABC):
    """One run's folder of immutable objects, made as `cls(url, run)` and used from several threads at once.

    Names are `/`-separated paths within the folder, and may start with a dot. A method that cannot tell what the
    store holds raises StoreUnreachable: it never reports that as absence. Only `create` and `put` make anything.
    """

    merge_gap: ClassVar[int] = 16 * 1024
    """Reading this many unwanted bytes costs about as much as asking for one more range."""

    def create(self) -> None:  # noqa: B027
        """Make the run's folder, in a store where folders have to be made. It may exist already."""

    def remove_if_empty(self) -> None:  # noqa: B027
        """Undo `create`: remove the folders that hold nothing, the run's own included. Delete no object."""

    @abstractmethod
    def put(self, name: str, data: bytes) -> bool:
        """Store `data` durably, unless the name is taken. True if the name now holds exactly these bytes."""

    @abstractmethod
    def read(self, ranges: Sequence[Range]) -> Sequence[bytes | PayloadError]:
        """Each range's bytes, fewer or none where the object ends early; a PayloadMissing where there is no object."""

    @abstractmethod
    def sizes(self, names: Sequence[str]) -> dict[str, int]:
        """The size of each of these objects that exists."""

    @abstractmethod
    def list(self) -> Iterator[Entry]:
        """Every object, in any order, fetched a page at a time as the caller goes on."""

    def list_folder(self, path: str) -> Iterator[Entry]:
        """The objects whose names begin with `path` and a slash. Override it if that can be had without the rest."""
        return (entry for entry in self.list() if entry.name.startswith(f"{path}/"))

    @abstractmethod
    def delete(self, names: Sequence[str]) -> dict[str, str]:
        """Delete what can be, and give the reason for each name that may remain. A missing name counts as deleted."""

    def snapshots(self, uid: str) -> Snapshots | None:
        """Only for a store whose `put` is not durable. `uid` is the run's unique id. Asking contacts nothing."""
        return None

    def close(self) -> None:  # noqa: B027
        """Let go of connections. Closing twice is fine."""


def stays_inside(name: str) -> bool:
    """Whether a name can only mean something within the folder."""
    return "\0" not in name and not {"", ".", ".."}.intersection(name.split("/"))
