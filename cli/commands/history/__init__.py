"""Commands that read a run's whole log."""
