"""Refuses to build from a checkout whose links are broken. `pyproject.toml` has all the settings.

Four packages lie at the top of the repository, and are installed under `tenure` through symbolic
links in that folder. With `core.symlinks=false`, git checks each link out as a small text file.
Setuptools would pass over those files without a word, and build a package that cannot start.
"""

import sys
from pathlib import Path

import setuptools

LINKED_PACKAGES = ("actors", "examples", "supervisor", "tui")


def check_links() -> None:
    # An unpacked sdist has real folders in place of the links, and those are just as good.
    package = Path(__file__).parent / "tenure"
    broken = [f"tenure/{name}" for name in LINKED_PACKAGES if not (package / name).is_dir()]
    if broken:
        sys.exit(
            f"Tenure cannot be built from this checkout: {', '.join(broken)} must be symbolic "
            "links to folders. Git checks links out as plain files when core.symlinks is false.\n"
            "To mend it, on a file system that has symbolic links, run:\n"
            "  git config core.symlinks true\n"
            f"  git checkout -- {' '.join(broken)}"
        )


check_links()
setuptools.setup()
