"""Values as trainers really have them are taken, and values of another shape are never stored as something else."""

from array import array

import numpy as np
import pytest

from prefix_ledger import errors
from prefix_ledger.client import arguments


@pytest.mark.parametrize("given", [[1, 2], (1, 2), range(1, 3), array("q", [1, 2]), np.int16([1, 2]), [np.uint8(1), 2]])
def test_any_flat_sequence_will_do(given):
    assert arguments.token_ids(given).tolist() == arguments.log_probabilities(given).tolist() == [1, 2]


@pytest.mark.parametrize("convert", [arguments.token_ids, arguments.log_probabilities])
@pytest.mark.parametrize(
    "given",
    [{5: -0.5}, {5, 6}, b"abcdefgh", "56", 5, 0, None, [[5]], [True], np.ones(2, bool), np.int64(0), np.array("")],
)
def test_other_shapes_are_refused(convert, given):
    with pytest.raises(errors.UsageError, match="flat list"):
        convert(given)


@pytest.mark.parametrize("given", [2, 2.0, np.int32(2), np.float32(2), np.array(2.0)])
def test_numpy_numbers_are_seconds(given):
    assert arguments.timeout(given) == arguments.flush_seconds(given) == 2


@pytest.mark.parametrize("given", ["2", "AUTO", None, True, 0, -1, np.nan, np.ones(2)])
def test_what_is_no_interval_is_refused(given):
    with pytest.raises(errors.UsageError, match="flush_seconds"):
        arguments.flush_seconds(given)


def test_a_media_digest_tells_items_and_their_order_apart():
    variants = [None, b"ab", [b"a", b"b"], [b"b", b"a"], b""]
    assert len(set(map(arguments.media_digest, variants))) == len(variants)
    assert (arguments.media_digest([]), arguments.media_digest([b"ab"])) == (None, arguments.media_digest(b"ab"))
    with pytest.raises(errors.UsageError, match="media must be bytes or text"):
        arguments.media_digest([{"url": "cat.png"}])
