"""Starting or restoring a run, and the checks of the store that go with it."""
