"""Benchmarks. Each is a command, checks its output, and prints what it measured."""
