"""What stands behind a shard's handle.

One thread, the `ShardWriter`'s, changes the shard's state and sends its commands, in order. It never waits for the
store: uploads run on other threads. Another thread polls. Callers take no lock that any of these needs, so a signal
handler may call the client wherever it falls: they add tokens to buffers, read the state, and queue jobs.
"""
