"""The processes that generate, and how a job starts, feeds and restarts them."""
