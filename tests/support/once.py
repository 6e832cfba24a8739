"""Does an expensive thing once in a test session, however many modules and workers ask for it.

A reference run costs seconds, and several tests compare with the same one. A fixture's scope does
not reach across xdist's workers, so the result is shared through a folder instead.
"""

import fcntl
import os
import shutil

from harness import Lab


def once(tmp_path_factory, name, build):
    """Returns the folder called `name`, which the first caller fills with `build(folder)`.

    Other callers wait for that, and must only read the folder. If `build` raises, the next caller
    starts again with an empty folder.
    """
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent  # Each worker has a folder of its own inside the session's.
    folder, done = root / f"once-{name}", root / f"once-{name}.done"
    with open(root / f"once-{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not done.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            done.touch()
    return folder


def shared_lab(tmp_path_factory, name, run):
    """Returns a lab in which `run(lab)` has been called once. Copy its files to change them."""

    def build(folder):
        with Lab(folder) as lab:
            run(lab)

    return Lab(once(tmp_path_factory, name, build))
