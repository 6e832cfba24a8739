"""This package saves and restores a run's *kept state*: `run.state` and what `run.keep` was given.

State takes two forms outside the training process. A *snapshot* lies in shared memory and outlives
a consumer. A *checkpoint* is a snapshot that has been written to disk, and outlives the machine.

- `kept` is the entry point for a consumer. It captures the objects' state and restores it.
- `snapshot` and `reader` write and read a snapshot's buffer, which `regions` lays out.
- `checkpoint` is the file format. `folder` and `opening` write and read the sharded folder format.
- `store` names, lists and removes checkpoints of both formats.
- `migrations` brings what earlier releases stored into the current form.

The supervisor must not import torch, so it uses only `store`, `drafts`, `sources`, `restoration`
and `migrations`.
"""
