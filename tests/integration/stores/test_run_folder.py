import random
import shutil
import signal
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from zlib import crc32

import pytest

from prefix_ledger.core.errors import PayloadCorrupt, PayloadMissing, StoreUnreachable, UsageError, WrongStore
from prefix_ledger.stores.pack import MAX_MEMBERS, Writer, split_key
from prefix_ledger.stores.registry import open_store
from prefix_ledger.stores.run_folder import RunFolder
from tests.support.processes import run

WRITER = Writer(3, "w-0", 2)
MEMBERS = [b"one", b"two", b"three"]


@pytest.fixture
def opened(tmp_path):
    return lambda **options: RunFolder(open_store(tmp_path, "run"), **options)


@pytest.fixture
def claimed(opened):
    def claim(uid="ours", **options):
        folder = opened(**options)
        folder.claim(uid, may_mark=True, must_hold_data=False)
        return folder

    return claim


@pytest.fixture
def folder(claimed):
    return claimed()


@pytest.fixture
def keys(folder):
    return folder.write("chunk", WRITER, MEMBERS)


@pytest.fixture
def pack(keys, tmp_path):
    return tmp_path / "run/.packs" / split_key(keys[0])[0]


@pytest.mark.parametrize(("may_mark", "must_hold_data"), [(False, False), (False, True), (True, True)])
def test_a_refused_claim_makes_nothing(opened, tmp_path, may_mark, must_hold_data):
    with pytest.raises(WrongStore, match="mounted"):
        opened().claim("ours", may_mark=may_mark, must_hold_data=must_hold_data)
    assert not (tmp_path / "run").exists()


def test_a_folder_that_another_program_filled_can_be_claimed(opened, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/..run.0123456789abcdef.partial").touch()
    with pytest.raises(WrongStore):
        opened().claim("ours", may_mark=True, must_hold_data=True)
    (tmp_path / "run/a").touch()
    opened().claim("ours", may_mark=True, must_hold_data=True)
    assert (tmp_path / "run/.run").read_text() == "ours\n"


def test_of_two_runs_that_race_one_gets_the_folder(claimed):
    with ThreadPoolExecutor(8) as pool:
        errors = [type(claim.exception()) for claim in [pool.submit(claimed, uid) for uid in "abababab"]]
    assert errors in ([type(None), WrongStore] * 4, [WrongStore, type(None)] * 4)


def test_an_unclaimed_folder_is_not_changed(opened, pack):
    with pytest.raises(UsageError):
        opened().write("chunk", WRITER, MEMBERS)
    with pytest.raises(UsageError):
        opened().delete_packs([pack.name])


@pytest.mark.parametrize("instead", ["nothing", "an empty folder", "another run"])
def test_a_store_that_went_away_answers_nothing_until_it_is_back(folder, claimed, keys, pack, tmp_path, instead):
    (tmp_path / "run").rename(tmp_path / "away")
    if instead == "an empty folder":
        (tmp_path / "run").mkdir()
    if instead == "another run":
        claimed("theirs")
    before = sorted(tmp_path.rglob("*"))
    for action, *arguments in [
        (folder.write, "chunk", WRITER, MEMBERS),
        (folder.read, keys),
        (folder.present, keys),
        (folder.members, pack.name),
        (list, folder.objects()),
        (folder.delete_packs, [pack.name]),
        (folder.delete_keys, ["a"]),
    ]:
        with pytest.raises(WrongStore if instead == "another run" else StoreUnreachable):
            action(*arguments)
    with pytest.raises(WrongStore):
        folder.check("ours")
    assert sorted(tmp_path.rglob("*")) == before
    shutil.rmtree(tmp_path / "run", ignore_errors=True)
    (tmp_path / "away").rename(tmp_path / "run")
    assert list(folder.read(keys).values()) == MEMBERS


def test_a_store_that_goes_during_a_delete_has_not_deleted(folder, pack, tmp_path, monkeypatch):
    delete = folder.store.delete
    monkeypatch.setattr(
        folder.store, "delete", lambda names: (tmp_path / "run").rename(tmp_path / "x") and delete(names)
    )
    with pytest.raises(StoreUnreachable):
        folder.delete_packs([pack.name])


def test_packs_split_only_past_their_limits(claimed):
    folder = claimed(pack_bytes=6)
    members = [b"abc", b"def", b"g", b"larger than a pack", b"h"]
    keys = folder.write("state", WRITER, members)
    assert [split_key(key)[1] for key in keys] == [0, 1, 0, 0, 0]
    assert folder.read(keys) == dict(zip(keys, members, strict=True))
    assert folder.write("state", WRITER, []) == []
    last = folder.write("state", WRITER, [b""] * (MAX_MEMBERS + 1))[-2:]
    assert [split_key(key)[1] for key in last] == [MAX_MEMBERS - 1, 0]
    assert folder.present(last) == set(last)


def test_names_follow_the_given_randomness_and_never_overwrite(claimed):
    assert claimed(random_bytes=bytes).write("terminal", WRITER, [b"a"]) == ["t-3-2-0000000000000000-w-0#0"]
    with pytest.raises(StoreUnreachable, match="already has"):
        claimed(random_bytes=bytes).write("terminal", WRITER, [b"b"])


def test_threads_share_a_folder(folder):
    def work(seed):
        chance = random.Random(seed)
        members = [chance.randbytes(chance.randrange(9000)) for _ in range(40)]
        wanted = dict(chance.sample(list(zip(folder.write("chunk", WRITER, members), members, strict=True)), 12))
        return folder.read(wanted) == wanted

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(24)))


def test_near_members_are_read_together_and_the_index_once(folder, monkeypatch):
    keys = folder.write("chunk", WRITER, [bytes(3000)] * 100)
    folder.read(keys[:1])
    asked, read = [], folder.store.read
    monkeypatch.setattr(folder.store, "read", lambda ranges: asked.extend(ranges) or read(ranges))
    folder.read([keys[n] for n in (90, 2, 0, 3, 2)])
    assert [wanted.end - wanted.start for wanted in asked] == [12_000, 3000]


def test_one_bad_key_spoils_no_other(folder, keys, pack):
    folder.store.put("plain/a#1", b"plain")
    bad = [f"{pack.name}#3", "c-1-1-0123456789abcdef-w#0", "gone", ".run", f".packs/{pack.name}", "../run/.run", ""]
    results = folder.read([*bad, keys[1], "plain/a#1"])
    assert {type(results.pop(key)) for key in bad} == {PayloadMissing}
    assert results == {keys[1]: b"two", "plain/a#1": b"plain"}
    assert folder.present([*bad, *results]) == set(results)


def test_a_flipped_bit_costs_one_member_or_in_the_index_all(opened, keys, pack):
    whole = pack.read_bytes()
    for at in range(len(whole)):
        pack.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        results = opened().read(keys)
        lost = [key for key, member in zip(keys, MEMBERS, strict=True) if results[key] != member]
        assert {type(results[key]) for key in lost} == {PayloadCorrupt}
        assert len(lost) == (3 if at < 56 else 1)


def test_a_pack_cut_at_any_byte(folder, opened, keys, pack):
    whole = pack.read_bytes()
    folder.read(keys)  # What this caches must not make `present` or `members` trust a pack.
    for size in range(len(whole)):
        pack.write_bytes(whole[:size])
        kept = {key for key, end in zip(keys, (59, 62, 67), strict=True) if end <= size}
        assert folder.present(keys) == kept
        assert {key for key, result in opened().read(keys).items() if not isinstance(result, PayloadCorrupt)} == kept
        if size < 56:
            with pytest.raises(PayloadCorrupt):
                folder.members(pack.name)
        else:
            assert folder.members(pack.name) == keys


def test_an_index_that_claims_an_exabyte(folder, keys, pack):
    index = struct.pack("<QI", 2**60, 0)
    fields = struct.pack("<4sIII", b"PLPK", 1, 1, crc32(index))
    pack.write_bytes(fields + struct.pack("<I", crc32(fields)) + index)
    assert isinstance(folder.read(keys)[keys[0]], PayloadCorrupt)


def test_a_writer_killed_in_mid_write_leaves_only_a_leftover(folder, tmp_path):
    script = f"""
import os, sys
from prefix_ledger.stores.run_folder import RunFolder, Writer
from prefix_ledger.stores.registry import open_store
folder = RunFolder(open_store(sys.argv[1], "run"))
folder.check("ours")
os.link = lambda *_, **__: os.kill(os.getpid(), 9)
folder.write("chunk", Writer(3, {"w" * 128!r}, 2), [b"one"])
"""
    assert run(sys.executable, "-c", script, tmp_path).returncode == -signal.SIGKILL
    (found,) = folder.objects()
    assert (found.kind, found.writer) == ("leftover", Writer(3, "w" * 128, 2))
    assert folder.delete_leftovers([found.name]) == {}
    assert list(folder.objects()) == []


def test_objects_are_classed_and_each_delete_takes_only_its_own_kind(folder, keys, pack):
    unknown = [".nfs0001", ".packs/notes", "a/.b", "back\\slash", keys[0]]
    for name in [*unknown, "a/b", pack.name]:
        folder.store.put(name, b"x")
    expected = {("unknown", name, 1, None) for name in unknown} | {("pack", pack.name, 67, WRITER)}
    assert set(folder.objects()) == expected | {("plain", "a/b", 1, None), ("plain", pack.name, 1, None)}
    others = [*unknown, ".run", "../.run", f".packs/{pack.name}"]
    assert set(folder.delete_keys([*others, "a/b", pack.name, "gone"])) == set(others)
    assert set(folder.delete_packs(others)) == set(folder.delete_leftovers(others)) == set(others)
    assert set(folder.objects()) == expected
