"""Questions about a run's past, answered by replaying its log."""
