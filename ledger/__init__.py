"""A custody ledger that lets half-finished rollouts survive a crash."""
