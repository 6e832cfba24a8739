"""Which sample has which ID, and how samples lie in shared memory."""
