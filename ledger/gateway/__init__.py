"""`prefix-ledger serve`: an OpenAI-compatible HTTP server that keeps every answer, finished or not, in the ledger."""
