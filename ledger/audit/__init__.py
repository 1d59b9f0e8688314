"""What operators and post-mortems ask of a ledger."""
