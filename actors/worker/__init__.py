"""The workers, which load samples from the job's datasets into slots.

`actor` is the process, and `protocol` has the supervisor's messages to it. The ledger tells it what
to load. `filling` carries those orders out, and `reading` runs the user's dataset code for it.
"""
