"""The coordinator commits a step, or ends an evaluation, once every rank has finished it."""
