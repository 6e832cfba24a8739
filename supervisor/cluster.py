"""This module works out which of a run's hosts this is, and where the hosts meet.

The flags `--nodes`, `--node-rank` and `--rendezvous` say so. Whatever they leave out is taken from
the environment variables of `torchrun` or of Slurm's `srun`.
"""

import ipaddress
import re
import socket
from collections.abc import Mapping

import attrs
import psutil

from tenure.job.errors import JobError
from tenure.supervisor.limits import LIMITS

WAIT_S = 600.0
ARRIVAL_CURE = (
    "check that every host was started with this --rendezvous and can reach it, or raise "
    "--host-timeout"
)
# Slurm gives step IDs from here on to a batch script and to the shell of `salloc`. Those run on
# one host only, however many the allocation has.
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0


@attrs.frozen
class Cluster:
    """A `Cluster` is this host's place in a run. The default is a run on one host.

    This host has the number `node`, among `nodes` hosts. The leader, host 0, listens at `address`
    and `port`.
    """

    nodes: int = 1
    node: int = 0
    address: str = ""
    port: int = 0
    wait_s: float = WAIT_S
    """The run waits this long for a host to arrive, or to come back."""
    has_store: bool = False
    """Whether `torchrun` is serving a store of its own on that port."""

    @property
    def silence_s(self) -> float:
        """A host that has been silent for this long counts as lost."""
        return min(LIMITS.silence_s, self.wait_s)

    @property
    def rendezvous(self) -> str:
        """The address and port as `--rendezvous` takes them, with an IPv6 address in brackets."""
        host = f"[{self.address}]" if ":" in self.address else self.address
        return f"{host}:{self.port}"


def find_cluster(
    nodes: int | None, node: int | None, rendezvous: str | None, env: Mapping[str, str]
) -> Cluster:
    """Combines the three flags with the launcher's variables in `env`. The flags win.

    `--nodes 1` ignores the launcher. Raises `JobError` unless the result names one host of a run.
    """
    launcher = Cluster() if nodes == 1 else _from_torchrun(env) or _from_srun(env) or Cluster()
    if nodes is None and launcher.nodes == 1 and (node or rendezvous):
        raise JobError("--node-rank and --rendezvous go with --nodes N")
    nodes = nodes or launcher.nodes
    if node is None:
        if nodes > 1 and launcher.nodes == 1:
            raise JobError(f"--nodes {nodes} needs --node-rank, from 0 to {nodes - 1}")
        node = launcher.node
    if node >= nodes:
        raise JobError(f"--node-rank counts from 0, so with --nodes {nodes} it cannot be {node}")
    if nodes == 1:
        return Cluster()
    address, port = _parse(rendezvous) if rendezvous else (launcher.address, launcher.port)
    if not address:
        raise JobError(f"--nodes {nodes} needs --rendezvous HOST:PORT, where HOST has node rank 0")
    has_store = launcher.has_store and port == launcher.port
    return Cluster(nodes, node, address, port, has_store=has_store)


def _parse(rendezvous: str) -> tuple[str, int]:
    """Splits `HOST:PORT` or `[IPV6]:PORT`."""
    match = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]+)):([0-9]{1,5})", rendezvous)
    if not match or not 0 < int(match[3]) < 1 << 16:
        raise JobError(f"the rendezvous must be HOST:PORT, such as gpu1:29400, not {rendezvous!r}")
    return match[1] or match[2], int(match[3])


def _number(env: Mapping[str, str], name: str, default: int = 0) -> int:
    try:
        return int(env.get(name, default))
    except ValueError:
        raise JobError(f"{name} must be a whole number, not {env[name]!r}") from None


def _from_torchrun(env: Mapping[str, str]) -> Cluster | None:
    """Returns what `torchrun` says of this host, or None if it did not start this process."""
    if "TORCHELASTIC_RUN_ID" not in env:
        return None
    if _number(env, "LOCAL_WORLD_SIZE") > 1:
        raise JobError("give torchrun --nproc-per-node 1, and Tenure --ranks N for each host")
    return Cluster(
        _number(env, "WORLD_SIZE", 1),
        _number(env, "RANK"),
        env.get("MASTER_ADDR", ""),
        _number(env, "MASTER_PORT"),
        has_store=env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
    )


def _from_srun(env: Mapping[str, str]) -> Cluster | None:
    """Returns what `srun` says of this host, or None unless it started us on several hosts."""
    step, nodes = _number(env, "SLURM_STEP_ID", -1), _number(env, "SLURM_STEP_NUM_NODES")
    if nodes < 2 or step not in range(_SLURM_SPECIAL_STEPS):
        return None
    if _number(env, "SLURM_STEP_NUM_TASKS", nodes) != nodes:
        raise JobError(
            "give srun --ntasks-per-node 1, and Tenure --ranks N for each host; "
            "or --nodes 1 if each task is a run of its own"
        )
    # The default port lies below those that Linux hands out by itself. It depends on the job and
    # not on the step, so a host that is started again finds the same one.
    port = _number(env, "MASTER_PORT", 20_000 + _number(env, "SLURM_JOB_ID") % 10_000)
    address = env.get("MASTER_ADDR") or _first_host(env.get("SLURM_STEP_NODELIST", ""))
    return Cluster(nodes, _number(env, "SLURM_NODEID"), address, port)


def _first_host(hosts: str) -> str:
    """Returns the first name in a Slurm list of hosts: `gpu03` for `gpu[03-05,09],big1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def interface_towards(address: str) -> str:
    """Returns the network interface by which this host reaches an IP address, or "" if unknown."""
    try:
        family = socket.AF_INET6 if ipaddress.ip_address(address).version == 6 else socket.AF_INET
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 9))  # For UDP this only chooses a route, and sends nothing.
            own = probe.getsockname()[0]
    except (OSError, ValueError):
        return ""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == own for entry in entries):
            return name
    return ""
