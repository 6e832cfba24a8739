"""The control socket, its requests, and the status."""
