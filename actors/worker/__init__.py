"""Loader workers: `dataset[index]` into a slot."""
