"""Simulated threads, queries, store and database connection."""
