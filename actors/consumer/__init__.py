"""Consumers: the user's `train(run)`, one per rank."""
