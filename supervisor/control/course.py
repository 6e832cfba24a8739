"""What the control socket needs of a supervisor: host 0's driver, or another host's follower."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

from tenure.supervisor.node.local import LocalNode


class Course(Protocol):
    node: LocalNode

    def shared_status(self) -> dict[str, Any]:
        """`hosts`, as a list of `Brief`s, and whatever else only host 0 knows."""

    async def operate(
        self, request: dict[str, Any], report: Callable[[str], None], left: "asyncio.Future[bool]"
    ) -> dict[str, Any]:
        """A request for the whole run. `left` says that its client has gone, and if it waited."""
