"""Checking a run's log, projections and store against each other."""
