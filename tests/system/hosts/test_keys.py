"""Only hosts that have the run's key get in, and nobody else learns or changes anything."""

import psutil
from cluster import Hosts
from operating import advance

from harness import wait_for


def test_a_host_with_another_key_is_refused_and_the_run_listens_nowhere_else(tmp_path):
    with Hosts(tmp_path, 2, address="localhost") as hosts:
        hosts.edit()
        for node, lab in enumerate(hosts.labs):
            del lab.env["TENURE_SECRET"]
            lab.env["XDG_CONFIG_HOME"] = str(tmp_path / f"config-{node}")
        hosts.start_all()
        assert "this host's key is not that of host 0" in hosts[1].finish(2)
        wait_for(lambda: "does not have this run's key" in hosts[0].output)
        assert not hosts[1].events("started")

        hosts[1].env["XDG_CONFIG_HOME"] = hosts[0].env["XDG_CONFIG_HOME"]
        hosts.start(1)
        advance(hosts[0])
        sockets = (each for lab in hosts.labs for p in lab.processes() for each in connections(p))
        listening = {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}
        assert ("127.0.0.1", hosts.port) in listening
        assert {address for address, _ in listening} == {"127.0.0.1"}


def connections(process):
    try:
        return process.net_connections("tcp")
    except psutil.NoSuchProcess:
        return []
