"""Opening a launch for weights that the ledger cannot vouch for. A trainer would have resumed from them without us."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TypeVar

from prefix_ledger.client.sync_async import Steps
from prefix_ledger.core import errors

T = TypeVar("T")

_log = logging.getLogger("prefix_ledger")


def start_or_fall_back(start: Callable[..., Steps[T]], run: str, label: str | None, required: bool) -> Steps[T]:
    """A label comes out of the folder that was loaded, so it is no mistake. A version is typed, and may be one."""
    try:
        return (yield from start())
    except errors.WrongWeights:
        if label is None:
            raise
        _log.warning("run %s: the loaded weights are not those that %s saved. Did all tensors load?", run, label)
        return (yield from start(forward=False))
    except errors.CheckpointUnavailable as error:
        if label is None and (required or not error.details.get("plausible")):
            raise
        weights = label or f"of weight version {error.details['weight_version']}"
        _log.warning("run %s holds no checkpoint %s, so it starts from these weights and reuses nothing", run, weights)
        return (yield from start(from_scratch=True))
