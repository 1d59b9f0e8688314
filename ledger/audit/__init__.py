"""What operators and post-mortems ask of a ledger. `replay` and `read_rollouts` are the parts for notebooks."""

from prefix_ledger.audit.history.replay import State, replay
from prefix_ledger.audit.history.source import Event
from prefix_ledger.audit.rollouts.reader import read_rollouts

__all__ = ["Event", "State", "read_rollouts", "replay"]
