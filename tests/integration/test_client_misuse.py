"""A wrong argument gets an error that names it, changes nothing, and troubles no other caller."""

import pytest

from prefix_ledger import errors
from prefix_ledger.core.resume import Terms


@pytest.mark.parametrize(
    "sampling",
    [
        {"logits_processors": [print]},
        {"temperature": object()},
        {"grammar": "\ud800"},
        {1: 2},
        {"min_tokens": "3"},
        {"min_new_tokens": [3]},
    ],
)
def test_bad_settings_are_refused_before_they_can_share_a_transaction(sampling):
    with pytest.raises(errors.UsageError):
        Terms.of(3, "0" * 64, 10, sampling)
