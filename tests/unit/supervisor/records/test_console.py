"""What the supervisor passes on to its own output."""

import os
import subprocess
import sys

from tenure.supervisor.records.console import Console
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.journal import Journal


def test_a_long_line_passes_through_whole(tmp_path, capfd):
    output, _ = Journal(RunFolder(tmp_path), console := Console()).sinks("consumer-0", echo=True)
    for piece in (b"x" * 50_000, b"x" * 50_000, b"\nlast", b""):
        output(piece)
    console.close()
    assert capfd.readouterr().out == "x" * 100_000 + "\nlast\n"


def test_a_reader_that_goes_away_does_not_spoil_the_exit_status():
    reader, writer = os.pipe()
    os.close(reader)
    program = (
        "from tenure.supervisor.records.console import Console;"
        "console = Console(); console.say('anyone there?'); console.close()"
    )
    environment = {**os.environ, "PYTHONUNBUFFERED": ""}
    result = subprocess.run([sys.executable, "-c", program], stdout=writer, env=environment)
    os.close(writer)
    assert result.returncode == 0
