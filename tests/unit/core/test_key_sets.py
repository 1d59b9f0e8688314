from hypothesis import given
from hypothesis import strategies as st

from prefix_ledger.core.key_sets import add_keys, from_bytes, has_key, key_set, keys_in, to_bytes, without

KEYS = st.sets(st.text("a#019", min_size=1, max_size=8))


@given(KEYS, KEYS)
def test_a_key_set_behaves_as_a_set(some, others):
    bitmaps = key_set(some)
    assert sorted(keys_in(bitmaps)) == sorted(some)
    assert {key for key in some | others if has_key(bitmaps, key)} == some
    assert without(bitmaps, key_set(others)) == key_set(some - others)
    both = dict(bitmaps)
    add_keys(both, key_set(others))
    assert both == key_set(some | others)


def test_a_packs_members_share_stored_bitmaps_that_stay_small_however_high_their_numbers():
    bitmaps = key_set(["pack", "pack#1", "pack#9", "pack#256", "pack#999999999"])
    stored = {"pack": b"\x01", "pack#0": b"\x02\x02", "pack#256": b"\x01", "pack#999999744": bytes(31) + b"\x80"}
    assert {stem: to_bytes(bitmap) for stem, bitmap in bitmaps.items()} == stored
    assert {stem: from_bytes(each) for stem, each in stored.items()} == bitmaps
