"""Pickles of format 1 name `Retry` by this module."""

from prefix_ledger.runtime.retry import Retry

__all__ = ["Retry"]
