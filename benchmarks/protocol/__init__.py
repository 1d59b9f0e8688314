"""Benchmarks that send protocol commands, with no client in between."""
