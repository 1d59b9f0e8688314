"""Parsing and printing for the command line."""
