"""Runs a command on the stand-in CUDA driver: `.venv-sim/bin/python tests/sim/on.py COMMAND...`.

It builds the driver if need be, and puts this interpreter's folder first on the command's PATH.
CONTRIBUTING.md says what the driver proves, and which variables describe the simulated host.
"""

import contextlib
import fcntl
import hashlib
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
PACKAGES = Path(sysconfig.get_path("platlib"))
COMPILER = ["g++", "-std=c++20", "-shared", "-fPIC", "-isystem", PACKAGES / "nvidia/cu13/include"]


def built(name, sources, headers, options):
    """Returns the path of a library, which is compiled once for each version of its sources."""
    digest = hashlib.sha256(repr(options).encode())
    for file in (*sources, *headers):
        digest.update(file.read_bytes())
    library = Path(sys.prefix, "sim", digest.hexdigest()[:16], name)
    library.parent.mkdir(parents=True, exist_ok=True)
    with open(library.with_name("lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            draft = library.with_name("draft")
            # One translation unit, since the headers take longer to compile than the code.
            whole = "".join(f'#include "{file}"\n' for file in sources)
            command = [*COMPILER, "-x", "c++", "-", *options, "-o", draft]
            subprocess.run(command, input=whole, text=True, check=True)
            draft.rename(library)
    return library


def build_driver():
    sources, headers = (sorted(HERE.glob(f"driver/*.{kind}")) for kind in ("cpp", "h"))
    options = ["-O1", "-Wall", "-Wno-unused-result", "-Wl,-soname,libcuda.so.1", "-ldl"]
    driver = built("libcuda.so.1", sources, headers, options)
    with contextlib.suppress(FileExistsError):
        driver.with_name("libnvidia-ml.so.1").symlink_to(driver.name)
    return driver


def build_kernels():
    torch = PACKAGES / "torch"
    version = (torch / "version.py", HERE / "driver" / "launch.h")
    options = ["-isystem", torch / "include", "-L", torch / "lib"]
    options += ["-lc10", "-lc10_cuda", "-ltorch_cpu", "-ltorch_cuda"]
    return built("kernels.so", [HERE / "kernels.cpp"], version, options)


def first_in(variable, path):
    return {variable: os.pathsep.join(filter(None, [str(path), os.environ.get(variable)]))}


def main(command):
    driver = build_driver()
    with tempfile.TemporaryDirectory(prefix="sim-", ignore_cleanup_errors=True) as host:
        env = {
            "SIM_HOST": host,
            **os.environ,
            "SIM_KERNELS": str(build_kernels()),
            **first_in("LD_PRELOAD", driver),
            **first_in("LD_LIBRARY_PATH", driver.parent),
            **first_in("PYTHONPATH", HERE / "site"),
            **first_in("PATH", Path(sys.executable).parent),
        }
        process = subprocess.Popen(command, env=env)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal sends it to the command too.
        signal.signal(signal.SIGTERM, lambda number, frame: process.terminate())
        status = process.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
