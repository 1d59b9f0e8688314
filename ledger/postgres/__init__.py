"""The log and its projections in PostgreSQL, and the embedded server."""
