"""Queries outside the write transaction, with a module for each reader or subject."""
