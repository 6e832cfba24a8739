"""Shared memory: the ring of slots, and how samples lie in it."""
