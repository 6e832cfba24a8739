"""Kept state: what survives a consumer, in snapshots and in checkpoint files."""
