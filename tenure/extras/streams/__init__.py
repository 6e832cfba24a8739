"""Named data streams, paired by time."""
