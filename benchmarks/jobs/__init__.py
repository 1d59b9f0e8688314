"""Benchmarks of whole jobs, with an engine or a trainer."""
