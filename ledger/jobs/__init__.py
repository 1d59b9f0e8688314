"""Whole jobs built on the public client."""
