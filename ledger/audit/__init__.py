"""What operators and post-mortems ask of a ledger. `replay` is the part for notebooks."""

from prefix_ledger.audit.history import Event
from prefix_ledger.audit.replaying import State, replay

__all__ = ["Event", "State", "replay"]
