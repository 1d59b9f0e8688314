"""What an operator does to a run: export, import, archive, rebuild, and changes to what is kept."""
