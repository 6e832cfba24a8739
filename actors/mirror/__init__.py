"""This package is the mirror's sidecar, which copies checkpoints to remote storage and back."""
