"""The collator: reads a unit from its slots, collates it, and leaves the batch for its rank."""

import os
from typing import Any

import torch

from tenure.actors.collator.protocol import COLLATOR, Collate, Serve
from tenure.actors.phases import Clock
from tenure.actors.runtime.actor import Actor
from tenure.actors.runtime.errors import Fault
from tenure.actors.runtime.link import Link
from tenure.actors.template.actor import Threads, import_job
from tenure.actors.template.code import Code, importer
from tenure.actors.template.protocol import Imported
from tenure.data.collating import Collating
from tenure.data.packing import Packed, fresh_bytes
from tenure.data.slots import memory
from tenure.data.slots.ring import Ring


class Collator(Actor):
    accepts = COLLATOR.accepts

    def __init__(self, code: Code) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        self._job = import_job(code)
        importer.on_new = lambda source: self._mailroom.parent.tell(Imported(source))
        self._by_source: dict[bool, Collating] = {}
        self._rank: Link | None = None
        memory.keep_freed_pages()

    def receive(self, message: Any) -> int | Fault | None:
        self._mailroom.heartbeat.rest()
        if isinstance(message, Collate):
            return self._collate(message)
        serve: Serve = message
        if self._rank and not self._rank.channel.ended:
            self._mailroom.disconnect(self._rank)
        self._ring, self._output = Ring(serve.ring), serve.output
        # As many as the rank has, since they can change a sum's rounding.
        torch.set_num_threads(Threads.per_rank(serve.threads_shared_by))
        self._rank = self._mailroom.connect("a rank", serve.rank)
        return None

    def _collate(self, order: Collate) -> int | Fault:
        unit, ring = order.unit, self._ring
        is_first = bool(unit.source) not in self._by_source
        if is_first:
            self._by_source[bool(unit.source)] = Collating(self._job._spec_of(unit.source))
        collating = self._by_source[bool(unit.source)]
        self._mailroom.heartbeat.begin(Clock.COLLATE, unit.first, unit.size)
        try:
            ring.check(unit.source, unit.keys, unit.runs)
            result = collating.run(lambda: ring.samples(unit, fresh_bytes), order.seed)
        except (Exception, SystemExit) as error:
            return Fault.of(error)
        try:
            packed = Packed(result)
        except Exception as error:
            cause = Fault.of(error).summary
            return Fault(f"its batch does not pickle ({cause}); set collate_in='consumer'", "")
        packed.write_at(self._output, 0)
        return packed.size_bytes
