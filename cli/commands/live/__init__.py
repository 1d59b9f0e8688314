"""Commands that show a run as it is now."""
