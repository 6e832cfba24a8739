"""The actors of a training run, and the runtime that they stand on."""
