"""Which sample has which ID, and reading it from a dataset."""
