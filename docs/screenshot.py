"""This script remakes the README's picture of the dashboard from a real run.

python docs/screenshot.py [COLUMNS ROWS FILE]
"""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import tenure
from tenure.tui.app import Dashboard

JOB = Path(tenure.__file__).parent / "examples" / "char_transformer.py"


async def screenshot(client: tenure.Client, size: tuple[int, int]) -> str:
    async def reach(step: int) -> None:
        while client.status()["step"] < step:
            await asyncio.sleep(0.1)

    dashboard = Dashboard(client)
    async with dashboard.run_test(size=size) as pilot:
        await reach(70)
        os.kill(client.status()["actors"][-1]["pid"], signal.SIGKILL)
        await reach(130)
        await client.checkpoint()
        await client.replace(microbatch=16)
        await reach(301)
        if dashboard.overview.has_class("-details"):  # The kill has opened them for a minute.
            await pilot.press("d")
        await pilot.pause(6)  # The curves are drawn anew every five seconds.
        return dashboard.export_screenshot(title="tenure top")


if __name__ == "__main__":
    columns, rows, file = sys.argv[1:] or (120, 32, Path(__file__).with_name("dashboard.svg"))
    with tempfile.TemporaryDirectory() as temporary:
        folder = os.path.join(temporary, "baseline")
        start = ["start", str(JOB), "--run-dir", folder, "--detach", "--slots", "704"]
        subprocess.run([sys.executable, "-m", "tenure", *start], check=True)
        client = tenure.connect(folder)
        try:
            Path(file).write_text(asyncio.run(screenshot(client, (int(columns), int(rows)))))
        finally:
            subprocess.run([sys.executable, "-m", "tenure", "stop", "--run-dir", folder])
