"""Commands, events, state and the rules. No I/O, clock or randomness."""
