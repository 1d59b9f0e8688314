"""The `tq://` store."""
