"""The mirror, which copies checkpoints to remote storage and fetches them back."""
