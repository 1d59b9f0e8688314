"""Benchmarks of the Python client, with real payloads."""
