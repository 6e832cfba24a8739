"""Runs a script without Tenure, as the reference that a supervised run is compared with."""

import socket
import subprocess
import sys

from forkserver import ForkedCommand
from torch.distributed import TCPStore

# The variables are set here, so that a rank's never end up in the fork server's environment.
_PROGRAM = """
import os, runpy, sys
os.environ.update({variables!r})
del sys.argv[0]
sys.path[0] = os.path.dirname(sys.argv[0])
# As under `python`, the globals outlive the script. Freeing them here would take the process group
# apart while its threads may still be at work.
script_globals = runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_script(lab, ranks, script, *args, limit_s=200):
    """Does what `python` does for one rank, and what `torchrun` does for several.

    `torchrun` itself would have its store listen on every interface.
    """
    if ranks == 1:
        _run_at_once(lab, [{}], script, args, limit_s)
        return
    store = _store_on_loopback()
    common = {
        "MASTER_ADDR": store.host,
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "GROUP_RANK": "0",
        "TORCHELASTIC_RUN_ID": "plain",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    each_rank = [common | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
    _run_at_once(lab, each_rank, script, args, limit_s)


def _store_on_loopback():
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    return TCPStore(
        host,
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=False,
    )


def _run_at_once(lab, variables_of_each, script, args, limit_s):
    log, processes = lab.path / "output", []
    with open(log, "a") as output:
        for variables in variables_of_each:
            program = _PROGRAM.format(variables=variables)
            argv = [sys.executable, "-c", program, str(script), *map(str, args)]
            if lab.preloads is None:
                options = {"cwd": lab.path, "env": lab.env, "stdout": output, "stderr": output}
                processes.append(subprocess.Popen(argv, **options))
            else:
                processes.append(ForkedCommand(argv, lab.path, lab.env, output, lab.preloads))
    for process in processes:
        assert process.wait(limit_s) == 0, log.read_text()
