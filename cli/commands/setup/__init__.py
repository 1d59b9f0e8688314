"""Commands that set up the database."""
