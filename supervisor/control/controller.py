"""This module has the interface through which the control socket reaches the run as a whole."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

from tenure.supervisor.node.local import LocalNode


class RunController(Protocol):
    """A `RunController` steers the run on this host. It is the driver or a follower.

    Every host has a control socket. A follower passes requests for the whole run on to the leader.
    """

    node: LocalNode

    def shared_status(self) -> dict[str, Any]:
        """Returns the keys of the status that only the leader knows, such as `hosts`."""

    async def operate(
        self, request: dict[str, Any], report: Callable[[str], None], left: "asyncio.Future[bool]"
    ) -> dict[str, Any]:
        """Carries out a request for the whole run, and returns its result.

        `report` sends the client a line of progress. `left` completes if the client goes away, and
        its value says whether the client had been waiting for the result.
        """
