"""Each module in these folders has a Typer `app`, whose commands join `prefix-ledger`."""
