"""Generic actors: processes, pipes, messages and supervision. Knows nothing of training."""
