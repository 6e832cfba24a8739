"""This package is the checkpoint I/O actor, which reads and writes checkpoints."""
