import errno
import os
import shutil
import sys

import pytest

from prefix_ledger.core.errors import PayloadCorrupt, PayloadMissing, StoreUnreachable, WrongStore
from prefix_ledger.runtime.whole_files import written_whole
from prefix_ledger.stores.base import Range
from prefix_ledger.stores.contract import StoreContract
from prefix_ledger.stores.registry import open_store
from prefix_ledger.stores.run_folder import MARK, RunFolder
from tests.support.processes import run


def failing(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


class TestDirectory(StoreContract):
    many = 30

    @pytest.fixture
    def store_location(self, tmp_path):
        return tmp_path / "not yet/là"


class TestDirectoryWithoutHardLinks(TestDirectory):
    @pytest.fixture(autouse=True)
    def _no_links(self, monkeypatch):
        monkeypatch.setattr(os, "link", failing(errno.EPERM))


@pytest.fixture
def store(tmp_path):
    store = open_store(tmp_path / "store", "run")
    store.create()
    return store


@pytest.fixture
def outside(tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/a").write_bytes(b"precious")
    yield tmp_path / "outside"
    assert [(path.name, path.read_bytes()) for path in (tmp_path / "outside").iterdir()] == [("a", b"precious")]


def test_the_file_is_synced_before_it_is_named_and_each_folder_after(tmp_path, monkeypatch):
    steps, fsync, link = [], os.fsync, os.link
    monkeypatch.setattr(os, "fsync", lambda file: (steps.append(os.fstat(file).st_ino), fsync(file)))
    monkeypatch.setattr(os, "link", lambda *args, **options: (steps.append("link"), link(*args, **options)))
    store = open_store(tmp_path / "store", "run")
    store.create()
    store.put("sub/a", b"x")
    inodes = [(tmp_path / path).stat().st_ino for path in (".", "store", "store/run", "store/run/sub/a")]
    assert steps == [*inodes, "link", (tmp_path / "store/run/sub").stat().st_ino]


def test_only_create_makes_the_runs_folder(store, tmp_path):
    shutil.rmtree(tmp_path / "store")
    store.read([Range("a/b")]), store.sizes(["a/b"]), store.delete(["a/b"]), list(store.list())
    with pytest.raises(StoreUnreachable):
        store.put("a/b", b"x")
    assert list(tmp_path.iterdir()) == []


def test_nothing_leads_out_of_the_folder(store, outside, tmp_path):
    (tmp_path / "store/run/folder").symlink_to(outside)
    (tmp_path / "store/run/file").symlink_to(outside / "a")
    names = ["folder/a", "../../outside/a", str(outside / "a"), "file"]
    assert {type(result) for result in store.read([Range(name) for name in names])} == {PayloadCorrupt}
    assert (store.sizes(names), list(store.list())) == ({}, [])
    for name in ("folder/b", "../../outside/b"):
        with pytest.raises(StoreUnreachable, match="symlink"):
            store.put(name, b"x")
    assert not store.put("file", b"x")
    assert set(store.delete(names)) == set(names) - {"file"}
    assert not (tmp_path / "store/run/file").is_symlink()


def test_the_store_may_be_a_symlink_but_not_the_runs_folder(store, outside, tmp_path):
    (tmp_path / "alias").symlink_to(tmp_path / "store")
    assert open_store(tmp_path / "alias", "run").put("a", b"x")
    (tmp_path / "store/linked").symlink_to(outside)
    linked = open_store(tmp_path / "store", "linked")
    actions = [(linked.read, [Range("a")]), (linked.delete, ["a"]), (linked.sizes, ["a"]), (list, linked.list())]
    for action, *arguments in [*actions, (linked.put, "b", b"x")]:
        with pytest.raises(WrongStore, match="symlink"):
            action(*arguments)


def test_odd_names_neither_hang_nor_hold_up_others(store, tmp_path):
    os.mkfifo(tmp_path / "store/run/pipe")
    store.put("folder/a", b"x")
    names = ["pipe", "folder", "n" * 400]
    assert {type(result) for result in store.read([Range(name) for name in names])} == {PayloadMissing}
    assert list(store.delete([*names, "folder/a"])) == ["folder"]
    assert list(store.list()) == []


@pytest.mark.parametrize("call", ["write", "fsync", "link", "mkdir"])
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EIO])
def test_a_failed_write_leaves_nothing_and_can_be_tried_again(store, monkeypatch, call, code):
    with monkeypatch.context() as patch:
        patch.setattr(os, call, failing(code))
        with pytest.raises(StoreUnreachable, match=os.strerror(code)):
            store.put("sub/a", b"x")
    assert list(store.list()) == []
    assert store.put("sub/a", b"x")


@pytest.mark.parametrize("can_delete", [True, False])
def test_a_file_system_with_neither_link_nor_rename_is_refused_and_left_unmarked(store, monkeypatch, can_delete):
    with monkeypatch.context() as patch:
        for call in ("link", "rename") if can_delete else ("link", "rename", "unlink"):
            patch.setattr(os, call, failing(errno.ENOSYS))
        with pytest.raises(WrongStore, match="neither link nor rename"):
            RunFolder(store).claim("ours", may_mark=True, must_hold_data=False)
    assert store.sizes([MARK]) == {}
    RunFolder(store).claim("ours", may_mark=True, must_hold_data=False)


def test_a_rename_that_fails_gives_the_name_up_again(store, monkeypatch):
    rename = os.rename
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    monkeypatch.setattr(os, "rename", lambda a, b, **at: (failing(errno.EIO) if b == "a" else rename)(a, b, **at))
    with pytest.raises(StoreUnreachable):
        store.put("a", b"x")
    assert list(store.list()) == []


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOSYS, errno.ENOTSUP])
def test_a_file_system_that_cannot_sync_a_folder_takes_packs_and_exports(store, monkeypatch, tmp_path, code):
    fsync = os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (failing(code) if os.path.isdir(file) else fsync)(file))
    assert store.put("sub/a", b"x")
    with written_whole(tmp_path / "export", approve=lambda _: None) as file:
        file.write(b"events")
    assert (tmp_path / "export").read_bytes() == b"events"


def test_a_write_that_the_kernel_cuts_short_is_not_published(store, tmp_path):
    script = """
import resource, sys
from prefix_ledger.stores.registry import open_store
store = open_store(sys.argv[1], "run")
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
store.put("a", bytes(10_000))
"""
    assert "StoreUnreachable: Could not write" in run(sys.executable, "-c", script, tmp_path / "store").stderr
    assert list(store.list()) == []


@pytest.mark.parametrize("code", [errno.EIO, errno.EACCES, errno.ESTALE, errno.ENOTCONN])
def test_a_failing_file_system_is_never_absence(store, monkeypatch, code):
    store.put("a", b"x")
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", failing(code))
        for action, argument in [(store.read, [Range("a")]), (store.sizes, ["a"]), (list, store.list())]:
            with pytest.raises(StoreUnreachable):
                action(argument)
        assert store.delete(["a"]) == {"a": os.strerror(code)}
