"""Commands that decide what a run keeps, and free the rest."""
