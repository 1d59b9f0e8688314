"""The tests that every store must pass. Subclass `StoreContract` in your own pytest suite:

class TestMyStore(StoreContract):
    @pytest.fixture
    def store_location(self, tmp_path):
        return f"mine://{tmp_path}"
"""

from __future__ import annotations

import random
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from prefix_ledger.core.errors import PayloadCorrupt, PayloadMissing, StoreUnreachable, WrongStore
from prefix_ledger.stores.base import Entry, Range, Store
from prefix_ledger.stores.pack import Writer
from prefix_ledger.stores.registry import open_store
from prefix_ledger.stores.run_folder import MARK, RunFolder

_WRITER = Writer(1, "w0", 1)
Opener = Callable[[str], Store]


class StoreContract:
    """Each test uses runs with fresh names, so all may share one location."""

    many = 1100
    """More objects than one page of a listing, or one bulk delete, holds."""

    @pytest.fixture
    def store_location(self) -> str:
        """The URL of a store to test."""
        raise NotImplementedError("Override the fixture store_location")

    @pytest.fixture
    def open_run(self, store_location: str) -> Iterator[Opener]:
        stem = uuid.uuid4().hex
        with ExitStack() as stack:
            yield lambda run: stack.enter_context(closing(open_store(store_location, f"{stem}-{run}")))

    @pytest.fixture
    def store(self, open_run: Opener) -> Store:
        store = open_run("run")
        store.create()
        return store

    @pytest.fixture
    def folder(self, store: Store) -> RunFolder:
        folder = RunFolder(store)
        folder.claim("ours", may_mark=True, must_hold_data=False)
        return folder

    @pytest.mark.parametrize("size", [0, 1, 6 * 2**20])
    def test_another_handle_reads_what_was_put(self, store: Store, open_run: Opener, size: int) -> None:
        data = random.Random(size).randbytes(size)
        assert store.put("a", data) is True
        other = open_run("run")
        assert list(other.read([Range("a"), Range("a", 0, size + 9)])) == [data, data]
        assert other.sizes(["a", "b"]) == {"a": size}

    def test_names_are_kept_exactly(self, store: Store) -> None:
        names = ["a b", "é/雪", "a#1", "a%20b", "a+b", "a?b=c&d", "<a>'\"*", "x/y/z", ".hidden/a", "A B", "n" * 255]
        for name in names:
            assert store.put(name, name.encode())
        assert list(store.read([Range(name) for name in names])) == [name.encode() for name in names]
        assert sorted(store.list()) == sorted(Entry(name, len(name.encode())) for name in names)
        assert store.delete(names) == {}
        assert list(store.list()) == []

    def test_a_folder_is_listed_alone(self, store: Store) -> None:
        for name in (".a/1", ".a/b/2", ".ab/3", "4"):
            store.put(name, b"")
        assert sorted(store.list_folder(".a")) == [Entry(".a/1", 0), Entry(".a/b/2", 0)]
        assert [list(store.list_folder(path)) for path in ("gone", "4", "..")] == [[], [], []]

    def test_put_never_overwrites_and_may_be_repeated(self, store: Store) -> None:
        assert store.put("a", b"first")
        assert not any(store.put("a", data) for data in (b"other", b"firs", b"first!", b""))
        assert store.put("a", b"first")
        assert list(store.read([Range("a")])) == [b"first"]
        assert list(store.list()) == [Entry("a", 5)]

    def test_one_of_racing_puts_wins(self, store: Store) -> None:
        with ThreadPoolExecutor(8) as pool:
            won = list(pool.map(lambda n: store.put("a", bytes([n]) * 1000), range(8)))
        assert won.count(True) == 1
        assert list(store.read([Range("a")])) == [bytes([won.index(True)]) * 1000]

    def test_ranges_are_cut_to_the_object(self, store: Store) -> None:
        data = b"0123456789"
        store.put("a", data)
        bounds = [(2, 5), (0, 1), (9, 10), (3, None), (4, 4), (8, 99), (10, 12), (10, None), (50, 60), (1, 2**62)]
        assert list(store.read([Range("a", *pair) for pair in bounds])) == [data[start:end] for start, end in bounds]

    def test_a_missing_object_spoils_no_other(self, store: Store) -> None:
        store.put("a/b", b"data")
        ranges = [Range("gone"), Range("a/b"), Range("gone", 1, 2), Range("a/b/c"), Range("x/y", 0, 0)]
        kinds = [type(result) for result in store.read(ranges)]
        assert kinds == [PayloadMissing, bytes, PayloadMissing, PayloadMissing, PayloadMissing]

    def test_empty_requests_are_fine(self, store: Store) -> None:
        assert (list(store.read([])), store.sizes([]), store.delete([])) == ([], {}, {})

    def test_a_run_never_made_is_empty(self, open_run: Opener) -> None:
        store = open_run("never")
        assert isinstance(store.read([Range("a")])[0], PayloadMissing)
        assert (list(store.list()), store.sizes(["a"]), store.delete(["a"])) == ([], {}, {})

    def test_delete_takes_only_what_is_named(self, store: Store) -> None:
        for name in ("a", "ab", "b/c"):
            store.put(name, b"x")
        assert store.delete(["gone", "a", "no/such"]) == {}
        store.delete(["b"])
        assert sorted(store.list()) == [Entry("ab", 1), Entry("b/c", 1)]
        assert isinstance(store.read([Range("a")])[0], PayloadMissing)

    def test_runs_are_apart(self, store: Store, open_run: Opener) -> None:
        neighbour = open_run("run2")  # Its name starts with the other's.
        neighbour.create()
        neighbour.put("a", b"theirs")
        assert (list(store.list()), store.sizes(["a"]), store.delete(["a"])) == ([], {}, {})
        assert list(neighbour.read([Range("a")])) == [b"theirs"]

    def test_many_objects_are_listed_and_deleted(self, store: Store) -> None:
        names = [f"{n % 3}/{n}" for n in range(self.many)]
        with ThreadPoolExecutor(16) as pool:
            assert all(pool.map(lambda name: store.put(name, b"x"), names))
        assert sorted(entry.name for entry in store.list()) == sorted(names)
        assert store.delete(names) == {}
        assert list(store.list()) == []

    def test_closing_twice_loses_nothing(self, store: Store, open_run: Opener) -> None:
        store.put("a", b"x")
        store.close()
        store.close()
        assert open_run("run").sizes(["a"]) == {"a": 1}

    def test_a_pack_from_write_to_delete(self, folder: RunFolder) -> None:
        members = [b"", *(f"member {n}".encode() for n in range(2000)), b""]
        keys = folder.write("chunk", _WRITER, members)
        assert folder.read(keys) == dict(zip(keys, members, strict=True))
        assert folder.read(keys[-1:]) == {keys[-1]: b""}
        assert folder.present(keys) == set(keys)
        (pack,) = folder.objects()
        assert (pack.kind, pack.writer, folder.members(pack.name)) == ("pack", _WRITER, keys)
        assert folder.delete_packs([pack.name]) == {}
        assert {type(result) for result in folder.read(keys).values()} == {PayloadMissing}
        assert (folder.present(keys), list(folder.objects())) == (set(), [])

    def test_a_truncated_pack_loses_only_its_tail(self, folder: RunFolder, store: Store) -> None:
        keys = folder.write("terminal", _WRITER, [b"one", b"two", b"three"])
        (name,) = (entry.name for entry in store.list() if entry.name != MARK)
        (whole,) = store.read([Range(name)])
        assert isinstance(whole, bytes)
        store.delete([name])
        store.put(name, whole[:-6])
        assert [type(folder.read([key])[key]) for key in keys] == [bytes, PayloadCorrupt, PayloadCorrupt]
        assert folder.present(keys) == {keys[0]}

    def test_another_run_is_refused(self, folder: RunFolder, open_run: Opener) -> None:
        with pytest.raises(WrongStore):
            RunFolder(open_run("run")).claim("theirs", may_mark=True, must_hold_data=False)
        folder.check("ours")

    def test_an_emptied_folder_is_not_taken_for_deleted(self, folder: RunFolder, store: Store) -> None:
        keys = folder.write("chunk", _WRITER, [b"one"])
        store.delete([entry.name for entry in store.list()])
        with pytest.raises(StoreUnreachable):
            folder.read(keys)
        with pytest.raises(StoreUnreachable):
            folder.write("chunk", _WRITER, [b"two"])
        with pytest.raises(WrongStore):
            RunFolder(store).claim("ours", may_mark=True, must_hold_data=True)
        assert list(store.list()) == []
