"""verl on the ledger: after a kill, training goes on from the stored rollouts.

    +actor_rollout_ref.rollout.agent.agent_loop_manager_class=prefix_ledger.integrations.verl.DurableManager

Each of verl's trainers loads that class, and stops if it cannot. verl's entry point for plug-ins would hide the error.
"""

from importlib.metadata import version

from prefix_ledger.errors import UsageError

__all__ = ["DurableManager"]

# The plug-in stands on private methods, and verl is often installed from a clone, past the extra's pin.
_TESTED = "0.9.1"

if (_found := version("verl")).partition("+")[0] != _TESTED:
    raise UsageError(f"prefix-ledger's plug-in needs verl {_TESTED}, and this is verl {_found}")

from prefix_ledger.integrations.verl.manager import DurableManager  # noqa: E402
