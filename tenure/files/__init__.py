"""This package keeps the user's files safe, although Tenure runs the user's code many times.

The code's calls on files are intercepted (`interception`), and go through a stack of layers that
all have the methods of a `Disk`:

- A `Scratch` takes the writes of code that must not change anything, and lets it read them back.
- A `SetUpDisk` records what a first set-up finds, and shows the same to one that runs again.
- A `JournalDisk` notes what the loop writes, so that the supervisor can `undo` lost steps.
- A `ForkDisk` keeps all that a fork writes away from the files of the run that it came from.

`guard` builds the stack that suits each moment of a process's life. Nothing here knows of
snapshots or imports torch: the records are keyed by position, and lie in the run folder.
"""
