"""The supervisor of a training run, and its client. Nothing here imports torch."""
