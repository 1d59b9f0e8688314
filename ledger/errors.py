"""Every exception that the Python API raises on purpose: one class per refusal code, all under `LedgerError`."""

from typing import TYPE_CHECKING

from prefix_ledger.core import errors as _errors
from prefix_ledger.core.errors import *  # noqa: F403

if not TYPE_CHECKING:
    __all__ = _errors.__all__
