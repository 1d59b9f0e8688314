"""What a shard does behind its handle: opening calls, flushing, sealing, completing and sending fragments."""
