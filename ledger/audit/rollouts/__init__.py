"""Reading the tokens that a run still has, as rows for a data set."""
