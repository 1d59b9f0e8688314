"""Questions about a run as it is now, answered from the public views."""
