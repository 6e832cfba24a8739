"""This module has what the supervisor asks the mirror's process, apart from `CatchUp`."""

from tenure.actors.sidecars import MIRROR as MIRROR
from tenure.actors.sidecars import Fetch as Fetch
from tenure.actors.sidecars import FindNewer as FindNewer
