"""How a group of rollouts is named here and in verl's queue.

A group is the rollouts of one prompt. Its uid is the number of prompts that were drawn before its own, where verl's is
random. The queue has the group under that uid, and each output under `uid_session_index`.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import transfer_queue

TRAIN = "train"  # the queue's partition


def rollout_name(group: str, session: int | str) -> str:
    return f"{group}.{session}"


def rollouts_of(keys: Iterable[str]) -> set[str]:
    """The rollouts that made the outputs with these keys."""
    return {rollout_name(*key.split("_")[:2]) for key in keys}


def group_of(name: str) -> str:
    return name.rpartition(".")[0]


def queued() -> dict[str, dict[str, Any]]:
    """The tag of each group that waits to be trained on, and of each output, by its key."""
    return dict((transfer_queue.kv_list(TRAIN) or {}).get(TRAIN, {}))
