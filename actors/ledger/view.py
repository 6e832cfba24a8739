"""The ledger's state, summed up for `status`."""

import itertools
from collections import Counter

from tenure.actors.ledger.machine import Ledger
from tenure.actors.ledger.protocol import Lease, View

_STATES = {b"l": "loading", b"r": "ready", b"L": "leased", b"R": "retained"}
_MOST_SPANS = 192
_MOST_LEASES = 32


def view(ledger: Ledger, now_s: float) -> View:
    cells = _training_cells(ledger)
    counts = {state: cells.count(code) for code, state in _STATES.items()}
    rest = {"evaluation": len(ledger.evaluation.cells), "free": ledger.slots.free}
    return View(
        frontier=ledger.frontier,
        mark=ledger.mark,
        limit=ledger.limit,
        counts={"total": ledger.slots.total, **counts, **rest},
        spans=(*_spans(cells), *((state, count) for state, count in rest.items() if count)),
        leases=tuple(_leases(ledger, now_s)[:_MOST_LEASES]),
        evaluated={name: done.count(1) for name, done in ledger.evaluation.finished.items()},
    )


def _training_cells(ledger: Ledger) -> bytearray:
    """One code from `_STATES` per sample, from the mark on, and then those that are still lent."""
    lent = ledger.mark - ledger.placement.start
    cells = ledger.placement.readiness()[lent:].translate(bytes.maketrans(b"\0\1", b"lr"))
    retained = ledger.frontier - ledger.mark
    if ledger.lanes:
        retained = ledger.lanes.held_before(ledger.frontier)
    cells[:retained] = b"R" * retained
    for lease in ledger.leases:
        leased = slice(*(retained + at - ledger.frontier for at in (lease.first, lease.end)))
        cells[leased] = cells[leased].replace(b"r", b"L")
    return cells + b"L" * lent


def _spans(cells: bytearray) -> list[tuple[str, int]]:
    """Exact while the states form few spans; otherwise each stretch shows as its first sample."""
    spans: list[tuple[str, int]] = []
    at = 0
    while at < len(cells):
        code = bytes(cells[at : at + 1])
        if len(spans) < _MOST_SPANS // 2:
            others = (cells.find(other, at) for other in _STATES if other != code)
            end = min((found for found in others if found >= 0), default=len(cells))
        else:
            end = at + -(-(len(cells) - at) // (_MOST_SPANS - len(spans)))
        spans.append((_STATES[code], end - at))
        at = end
    return spans


def _leases(ledger: Ledger, now_s: float) -> list[Lease]:
    readers = Counter((lease.first, lease.end) for lease in ledger.leases)
    training = (
        Lease(
            f"consumer-{lease.reader}",
            "training",
            "",
            lease.first,
            lease.end - lease.first,
            readers[lease.first, lease.end],
            now_s - lease.since_s,
        )
        for lease in sorted(ledger.leases, key=lambda lease: lease.first)
    )
    evaluation = (
        Lease(
            f"consumer-{held.read.reader}",
            "evaluation",
            held.read.source,
            held.read.first,
            held.read.count,
            max(ledger.evaluation.cells[held.read.source, n].readers for n in held.samples),
            now_s - held.since_s,
        )
        for held in ledger.evaluation.leases
    )
    return list(itertools.chain(training, evaluation))
