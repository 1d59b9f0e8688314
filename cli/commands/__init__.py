"""Each module here has a Typer `app`, whose commands join `prefix-ledger`."""
