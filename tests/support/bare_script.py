"""Runs a script under the engine with no supervisor: `bare_script.py STATE_FOLDER SCRIPT [ARGS]`.

Every step's snapshot goes into a checkpoint file, and the same command goes on from that. With
`DIE_AT=N` the process kills itself once step N is saved. It does not guard the script's files.
Importing this module patches torch, so no test may do that in its own process.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
from bare_scripts import REFUSED, STARTS_AGAIN
from keeping import written

from tenure.actors.template.code import Code, importer
from tenure.scripts import course
from tenure.state import checkpoint
from tenure.state.kept import Kept
from tenure.state.shards import Alone, Shards

_mains = []
course.prepare()


class BareStage:
    rank, ranks, rewinds = 0, 1, 0
    is_fork = False
    run_id, began_s, is_private = "bare", 0.0, False

    def __init__(self, folder, is_standby=False):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.is_standing_by = is_standby
        self.step = self.highest_step = 0
        self.kept = Kept("code", torch.device("cpu"), None, self.warn)
        found = self.folder / "first_loop"
        self.first_loop = found.read_text() if found.exists() else ""
        self._snapshot = None
        if not is_standby:
            self._open()

    def _open(self):
        if (self.folder / "state.pt").exists():
            state, block = checkpoint.read(self.folder / "state.pt")
            self._snapshot = written(state)
            self.step = self.highest_step = block["step"]
            self.kept.open(self._snapshot)

    def note(self, event, **fields):
        with open(self.folder / "events.jsonl", "a") as file:
            file.write(json.dumps({"event": event, "step": self.step, **fields}) + "\n")

    def agree_to_rehearse(self):
        return self.is_standing_by

    def await_takeover(self, where):
        if self.is_standing_by:
            self.is_standing_by = False
            self._open()
            self.note("took_over", where=where)

    def abandon_standby(self, error):
        self.refuse(f"standby: {error!r}")

    def restore(self):
        self.note("restored", changes=self.kept.restore().changes)

    def enter(self, first_loop):
        (self.folder / "first_loop").write_text(first_loop)
        if self.kept.is_at_boundary():
            self._save()

    def start_again(self, first_loop):
        (self.folder / "first_loop").write_text(first_loop)
        self.note("started_again")
        os._exit(STARTS_AGAIN)

    def begin_step(self):
        pass

    def end_step(self, *, ends_loop, has_update=True):
        self.step += has_update
        self._save()
        self.note("committed", ends_loop=ends_loop)
        if os.environ.get("DIE_AT") == str(self.step):
            sys.stdout.flush()
            os.kill(os.getpid(), signal.SIGKILL)

    def _save(self):
        self._snapshot = written(self.kept.capture())
        checkpoint.write(self.folder / "state.pt", self._snapshot, {"step": self.step})

    def newest_snapshot(self):
        return Shards({0: self._snapshot}, 0, Alone())

    def log(self, name, value):
        pass

    def check_loss(self, loss):
        pass

    def expect_steps(self, total):
        pass

    def warn(self, text):
        self.note("warning", text=text)

    def refuse(self, reason):
        self.note("refused", reason=reason)
        print(f"refused: {reason}", flush=True)
        os._exit(REFUSED)


def main(folder, script, *args, is_standby=False):
    _mains.append(sys.modules["__main__"])  # The script takes that name.
    code = Code(os.path.abspath(script), args=args)
    course.run_script(BareStage(folder, is_standby), lambda: importer.run_script(code))


if __name__ == "__main__":
    main(*sys.argv[1:])
