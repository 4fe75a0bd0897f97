"""Columnar data, the way from an entity to its shard, and the stream clock. Nothing here does I/O."""
