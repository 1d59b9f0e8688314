"""Loading the part of a run's state that a batch of commands needs."""
