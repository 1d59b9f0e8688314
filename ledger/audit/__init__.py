"""What operators and post-mortems ask of a ledger. `replay` is the part for notebooks."""

from prefix_ledger.audit.history.replay import State, replay
from prefix_ledger.audit.history.source import Event

__all__ = ["Event", "State", "replay"]
