"""Adapters for the frameworks that RL teams run."""
