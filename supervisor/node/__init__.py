"""This package runs one host's processes, slots and snapshots, as the run's machine orders."""
