"""The name under which `saving.py` knows the rank's context."""

from tenure.loop.context import RankContext

Backend = RankContext
