"""Consumers: the processes that run `train`, one per rank."""
