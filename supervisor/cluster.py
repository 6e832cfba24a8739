"""Which host of how many this is, from the flags, or else from `torchrun` or `srun`."""

import ipaddress
import re
import socket
from collections.abc import Mapping

import attrs
import psutil

from tenure.job.errors import JobError
from tenure.supervisor.limits import LIMITS

WAIT_S = 600.0
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0  # From here on: a batch script, or the shell of `salloc`.


@attrs.frozen
class Cluster:
    nodes: int = 1
    node: int = 0
    address: str = ""
    port: int = 0
    wait_s: float = WAIT_S
    """For a host to arrive, or to come back."""
    has_store: bool = False
    """`torchrun` has a store of its own on that port."""

    @property
    def silence_s(self) -> float:
        """After which a host counts as lost."""
        return min(LIMITS.silence_s, self.wait_s)

    @property
    def rendezvous(self) -> str:
        return (
            f"[{self.address}]:{self.port}"
            if ":" in self.address
            else f"{self.address}:{self.port}"
        )


def find_cluster(
    nodes: int | None, node: int | None, rendezvous: str | None, env: Mapping[str, str]
) -> Cluster:
    """Raises `JobError` unless the flags, with what the launcher adds, name one host of a run."""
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
    step, nodes = _number(env, "SLURM_STEP_ID", -1), _number(env, "SLURM_STEP_NUM_NODES")
    if nodes < 2 or step not in range(_SLURM_SPECIAL_STEPS):
        return None
    if _number(env, "SLURM_STEP_NUM_TASKS", nodes) != nodes:
        raise JobError(
            "give srun --ntasks-per-node 1, and Tenure --ranks N for each host; "
            "or --nodes 1 if each task is a run of its own"
        )
    # Below the ports that Linux hands out, and the same for a host that is started again.
    port = _number(env, "MASTER_PORT", 20_000 + _number(env, "SLURM_JOB_ID") % 10_000)
    address = env.get("MASTER_ADDR") or _first_host(env.get("SLURM_STEP_NODELIST", ""))
    return Cluster(nodes, _number(env, "SLURM_NODEID"), address, port)


def _first_host(hosts: str) -> str:
    """Of a Slurm list such as `gpu[03-05,09],big1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def interface_towards(address: str) -> str:
    """The network interface through which this host reaches an IP address; empty if unknown."""
    try:
        family = socket.AF_INET6 if ipaddress.ip_address(address).version == 6 else socket.AF_INET
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 9))  # This only chooses a route.
            own = probe.getsockname()[0]
    except (OSError, ValueError):
        return ""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == own for entry in entries):
            return name
    return ""
