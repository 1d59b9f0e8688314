"""Each module in these folders has a Typer `app`, whose commands join `prefix-ledger` under the folder's heading."""

HEADINGS = {
    "jobs": "Run a job",
    "live": "See where a run stands",
    "history": "Look into a run's history, or move it",
    "admin": "Keep and free a run's data",
    "setup": "Set up the database",
}
