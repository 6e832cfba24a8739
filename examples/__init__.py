"""Example programs. Each runs on its own."""
