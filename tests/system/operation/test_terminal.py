"""A run outlives its dashboard and that dashboard's terminal, which is a real pseudo-terminal."""

import contextlib
import os
import re
import select
import signal
import subprocess

import pytest

from harness import JOBS, Lab, wait_for


class Terminal:
    def __init__(self, lab, *command, **env):
        self.fd, theirs = os.openpty()
        self.seen = b""
        self.process = subprocess.Popen(
            lab.argv(*command),
            env={**lab.env, "TERM": "xterm-256color", "COLUMNS": "80", "LINES": "24", **env},
            preexec_fn=lambda: (os.login_tty(theirs), signal.signal(signal.SIGHUP, signal.SIG_IGN)),
            pass_fds=[theirs],
        )
        os.close(theirs)

    def expect(self, text):
        def arrived():
            with contextlib.suppress(OSError):
                while select.select([self.fd], [], [], 0)[0]:
                    self.seen += os.read(self.fd, 1 << 16)
            return text.encode() in self.seen

        wait_for(arrived)


@pytest.mark.slow
def test_leaving_the_dashboard_or_losing_its_terminal_never_ends_the_run(tmp_path):
    with Lab(tmp_path) as lab:
        terminal = Terminal(lab, "start", JOBS / "watched.py", "--tui")
        terminal.expect("RUNNING")
        supervisor = lab.client.status()["pid"]
        os.close(terminal.fd)
        terminal.process.wait(60)

        for key, env in ((b"q", {}), (b"\x03", {"NO_COLOR": "1"})):
            terminal = Terminal(lab, "top", **env)
            terminal.expect("frontier")
            os.write(terminal.fd, key)
            terminal.expect(f"tenure stop --run-dir {lab.dir}")
            assert terminal.process.wait(60) == 0
            assert bool(re.search(rb"[\[;]38;[25];", terminal.seen)) == (not env)
            os.close(terminal.fd)

        step = lab.client.status()["step"]
        assert lab.until(lambda status: status["step"] > step)["pid"] == supervisor
        assert "needs a terminal" in lab.tenure("top", expect=2).stdout
