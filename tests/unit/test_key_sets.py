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


def test_a_packs_members_share_one_stored_bitmap():
    [(stem, bitmap)] = key_set(["pack", "pack#0", "pack#8"]).items()
    assert (stem, to_bytes(bitmap), from_bytes(b"\x03\x02")) == ("pack", b"\x03\x02", bitmap)
