"""The write transaction: taking the lock, appending events and updating the projections."""
