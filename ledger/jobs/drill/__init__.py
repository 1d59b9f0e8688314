"""`prefix-ledger drill`: killing a job to show that it recovers."""
