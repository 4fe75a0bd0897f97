"""Shards, the actors that run them, and the operators that they fold."""
