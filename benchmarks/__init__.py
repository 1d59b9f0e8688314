"""Benchmarks: `make bench`. docs/internals/performance.md has the figures and the method."""
