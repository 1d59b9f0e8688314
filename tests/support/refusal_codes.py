"""Every code that an answer can have."""

from prefix_ledger.core import errors

CODES = {
    kind.code
    for kind in vars(errors).values()
    if isinstance(kind, type) and issubclass(kind, errors.Refusal) and "code" in vars(kind)
}
