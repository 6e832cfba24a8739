"""Helpers that reach outside the run: trackers, the mirror and commands. None can stall it."""
