"""Which files are the user's own, and which belong to Python, a library or Tenure."""

import os
import site
import sysconfig

from tenure.actors.runtime.errors import is_ours

_ROOTS = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
INSTALLED = tuple(os.path.join(root, "") for root in _ROOTS)


def is_users(path: str | None) -> bool:
    return bool(path and not path.startswith((*INSTALLED, "<")) and not is_ours(path))
