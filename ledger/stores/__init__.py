"""Where the tokens are: the payload format, packs and the stores. These names are for writing your own."""

from prefix_ledger.stores.base import Entry, Range, Snapshots, Store

__all__ = ["Entry", "Range", "Snapshots", "Store"]
