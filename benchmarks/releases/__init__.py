"""This code beside earlier releases, in one run."""
