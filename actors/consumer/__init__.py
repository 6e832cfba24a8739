"""This package is the consumer: the actor that runs the job's `train` for one rank.

`actor` builds a `tenure.loop.loop.Loop`, and gives it the batch source in `batches` and the commit
channel in `commits`. A standby's loop begins with those in `standby` instead.
"""
