"""This package is the supervisor of a training run, and its client. Nothing here imports torch.

`main.py` is the supervisor's process. `policy/` decides what happens and does no I/O. The other
folders act: `node/` runs one host's actors, `hosts/` joins several hosts, `control/` answers
clients, and `records/` writes the run folder and the console.
"""
