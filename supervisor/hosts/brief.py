"""What a host shows the others of how it is doing."""

import os
import socket
from collections.abc import Iterable

import attrs

from tenure.supervisor.hosts.protocol import Brief
from tenure.supervisor.node.local import LocalNode


def brief(node: LocalNode) -> Brief:
    context, rank_group = node.context, node.rank_group
    found = Brief(
        node.launch.cluster.node,
        "joining",
        socket.gethostname(),
        str(context.folder.path),
        os.getpid(),
    )
    if not node.has_begun:
        return found
    gpus = (
        [member.metered.gpu for member in rank_group.members if member.metered.gpu]
        if rank_group
        else []
    )
    return attrs.evolve(
        found,
        state="present",
        step=node.step,
        ranks=list(node.plan.own_ranks),
        workers=node.supplies.current.workers,
        restarts=sum(
            seat.restarts for seat in context.seats.values() if seat.role != "checkpoint_io"
        ),
        waiting_share=node.chronicle.throughput.shares.get("waiting", 0.0),
        gpu_bytes=sum(gpu.reserved_bytes for gpu in gpus) if gpus else None,
    )


def list_hosts(node: LocalNode, others: Iterable[Brief]) -> list[Brief]:
    """Every host of the run, or none if there is only this one."""
    cluster = node.launch.cluster
    if cluster.nodes == 1:
        return []
    known = {each.node: each for each in others} | {cluster.node: brief(node)}
    return [known.get(number, Brief(number)) for number in range(cluster.nodes)]
