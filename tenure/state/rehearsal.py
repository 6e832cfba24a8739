"""This module takes back the step that a standby rehearses, so that a restore can follow."""

from typing import Any

import torch
from torch.optim import Optimizer

from tenure.actors.runtime.descriptors import shared_memory
from tenure.data.digest import digest
from tenure.job.errors import JobError
from tenure.state.kept import Kept
from tenure.state.objects import state_of
from tenure.state.shards import Peers, Shards
from tenure.state.snapshot import MappedBuffer


class Rehearsal:
    """Saves the kept state just before a rehearsed step, and puts it back in `undo`.

    If the state is sharded, all ranks must make it and undo it together.
    """

    def __init__(self, kept: Kept, peers: Peers, shards: int) -> None:
        self._kept = kept
        before, buffer = kept.twin(None), MappedBuffer(shared_memory("rehearsal"))
        before.restore()
        self._revert = before.remember()
        buffer.write(before.capture())
        buffer.release()
        self._saved = Shards({peers.rank if shards else 0: buffer.descriptor}, shards, peers)
        self._digests = self._digests_now()

    def undo(self) -> None:
        kept, spare = self._kept, {}
        self._revert()
        for optimizer in kept.of_type(Optimizer):
            if type(optimizer).load_state_dict is Optimizer.load_state_dict:
                spare[optimizer] = dict(optimizer.state)
        kept.twin(self._saved).restore()
        kept.spare_states = {each: state for each, state in spare.items() if not each.state}
        now = self._digests_now()
        if names := [name for name in now if now[name] != self._digests[name]]:
            raise JobError(f"loading the state of {names[0]} does not take a step back")

    def _digests_now(self) -> dict[str, Any]:
        """Of those whose loading may add to what they hold, instead of replacing it."""
        return {
            name: digest(state_of(value))
            for name, value in self._kept.objects.items()
            if not isinstance(value, torch.nn.Module | Optimizer)
            and not type(value).__module__.startswith("torch")
        }
