"""`prefix-ledger generate`: batch generation that survives any kill."""
