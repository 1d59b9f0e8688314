"""What every door has in common: a job of many shards, its episodes, its saves and the identity of what it runs."""
