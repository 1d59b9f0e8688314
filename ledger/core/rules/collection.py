"""Deciding that a key may go. A key is condemned only if nothing protects it and the run has no hold."""

from __future__ import annotations

from prefix_ledger.core import commands, errors
from prefix_ledger.core.commands import Answer
from prefix_ledger.core.key_sets import key_set, keys_in, without
from prefix_ledger.core.rules.runs import NAMED_IN_A_REFUSAL
from prefix_ledger.core.state import RunState


def condemn(state: RunState, command: commands.OnKeys) -> Answer:
    names, keys = command["keys"], state.keys
    if state.holds:
        kept = [name for name in names if name not in state.tombstones]
    else:
        kept = [name for name in names if name in keys and state.is_protected(keys[name])]
    needed = set(kept)
    return {"condemned": [name for name in names if name not in needed], "kept": kept}


def deleted(state: RunState, command: commands.OnKeys) -> Answer:
    unexpected = keys_in(without(key_set(command["keys"]), state.undeleted))
    if strays := sorted(key for key in unexpected if key not in state.tombstones):
        raise errors.NotCondemned(
            f"{len(strays)} of the keys are not condemned, such as {strays[0]!r}", {"keys": strays[:NAMED_IN_A_REFUSAL]}
        )
    return {}
