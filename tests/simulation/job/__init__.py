"""The simulated job, written on the public client as a user would."""
