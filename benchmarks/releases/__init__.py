"""This code beside the first release, in one run."""
