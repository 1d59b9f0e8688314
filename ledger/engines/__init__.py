"""Continuing a prefix on one inference engine each."""
