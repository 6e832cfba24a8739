"""This package answers a run's clients: the control socket, its requests, and the status."""
