"""This module makes the summary, which stands in for the detailed panels while all is well.

It keeps the slots, the frontier, the leases and the memory in view in two lines, and leaves the
rest of the screen to the curves.
"""

from rich.text import Text

from tenure.supervisor.control.bottleneck import SHORT_OF_DATA
from tenure.tui import slots
from tenure.tui.panels import Status, gpu_bar, lease_span
from tenure.tui.text import FAINT, WARN, fitting, line, size

_RECENT_FAILURE_S = 60.0
_WIDE = 140
_MOST_LEASES = 4


def needs_details(status: Status) -> bool:
    """Says whether data is short or an actor has failed, which the detailed panels explain."""
    if status.get("state") in ("held", "failed"):
        return True
    if status.get("state") != "running":
        return False
    is_short = status.get("time_shares", {}).get("waiting", 0.0) > SHORT_OF_DATA
    failed_s = [event["time"] for event in status.get("troubles", ())]
    has_failed = any(status["time"] - each < _RECENT_FAILURE_S for each in failed_s)
    is_frozen = any(actor["state"] == "stopped" for actor in status["actors"])
    return is_short or status.get("workers") == 0 or has_failed or is_frozen


def title(status: Status) -> Text:
    """Counts the processes, and the run's failures."""
    alive = sum(bool(actor["pid"]) for actor in status["actors"])
    text = line(f"{alive or 'No'} {'process' if alive == 1 else 'processes'}")
    if failures := status.get("totals", {}).get("failures"):
        text.append(f"  {failures} {'failure' if failures == 1 else 'failures'}", WARN)
    return line(text, ("  d shows the details", FAINT))


def lines(status: Status, width: int) -> list[Text]:
    """Returns a line for the slots, if the run has any, and one for the leases and the memory."""
    if ring := status["slots"]:
        memory = _memory(status, width * 3 // 5)
        leases = _leases(status, width - memory.cell_len - 3)
        return [_slots(ring, width), fitting(width, memory, leases, gap="   ")]
    parts = [_memory(status, width)]
    if batch_bytes := status.get("batch_bytes"):
        parts.append(line(("DataLoader batches ", FAINT), size(batch_bytes)))
    return [fitting(width, *parts, gap="   ")]


def _slots(ring: Status, width: int) -> Text:
    label = line(("Slots  ", FAINT))
    counts = slots.legend(ring, width) if width >= _WIDE else slots.count(ring, "ready")
    figures = line("  ", counts, "  ", slots.marker(ring, "frontier"))
    cells = max(width - label.cell_len - figures.cell_len, slots.MARKER_CELLS + 1)
    return line(label, *slots.slot_map(ring, cells, 1), figures)


def _leases(status: Status, width: int) -> Text:
    leases = status["leases"]
    spans = [line(lease_span(lease)) for lease in leases[:_MOST_LEASES]]
    if spans:
        spans[0] = line(("on samples ", FAINT), spans[0])
    return fitting(width, line(("Leases ", FAINT), f"{len(leases)}"), *spans, gap=" ")


def _memory(status: Status, width: int) -> Text:
    """Shows each GPU's memory, or the fullest one's, or without a GPU the training processes'."""
    label = line(("Memory ", FAINT))
    if not (gpus := status["gpus"]):
        ranks = [actor for actor in status["actors"] if actor["role"] == "consumer"]
        used = [actor["memory_bytes"] or 0 for actor in ranks if actor["pid"]]
        if not used:
            return line(label, ("none in use", FAINT))
        return line(label, size(sum(used)), (" of RAM, no GPU", FAINT))
    each = [gpu_bar(gpu, 28) for gpu in gpus]
    if label.cell_len + sum(text.cell_len + 2 for text in each) - 2 <= width:
        return line(label, Text("  ").join(each))
    fullest = max(gpus, key=lambda gpu: (gpu["used_bytes"] or 0) / (gpu["total_bytes"] or 1))
    return line(label, gpu_bar(fullest, 24), (f" fullest of {len(gpus)}", FAINT))
