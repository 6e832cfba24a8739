"""Every decision about a run's course, as pure machines: no I/O, and no clock."""
