"""Autoregressive generation with a KV cache and continuous batching. The main loop is in scheduler.py."""
