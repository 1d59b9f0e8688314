"""What a shard does. A function that takes a `ShardWriter` runs in the caller; one that takes a `Sender` is a job."""
