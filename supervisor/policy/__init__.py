"""The pure machines that decide a run's course. Nothing here does I/O or reads a clock.

Start with `run.py`, which owns the other parts. `events.py` is what it hears, `commands.py` what it
orders, and `modes.py` what a run can be doing.
"""
