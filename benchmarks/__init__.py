"""Benchmarks of minigpt against other engines. docs/benchmarks.md has the commands and the method."""
