"""What a job declares about value augmentation."""

import math
from typing import Any, Literal

import attrs

from tenure.extras.augmentation import values
from tenure.extras.augmentation.blur import MOST_DIRECTIONAL_SIGMA, MOST_SIGMA
from tenure.job.errors import JobError
from tenure.job.plugins import Augmentation

Range = tuple[float, float]
Key = str | int

_BOUNDS = {
    "contrast": (0.0, math.inf),
    "brightness": (-math.inf, math.inf),
    "gamma": (1e-3, math.inf),
    "noise": (0.0, math.inf),
    "blur": (0.0, MOST_SIGMA),
    "blur_along": (0.0, MOST_DIRECTIONAL_SIGMA),
    "blur_across": (0.0, MOST_DIRECTIONAL_SIGMA),
}


@attrs.frozen(kw_only=True)
class ValueAugmentation(Augmentation):
    """Normalises a volume, then changes it by amounts drawn uniformly from (low, high) ranges.

    `volume` and `valid` are keys or positions in the sample. The default ranges change nothing.
    """

    volume: Key = "volume"
    valid: Key | None = None
    defer: Literal["none", "blur", "all"] = "none"
    contrast: Range = (1.0, 1.0)
    brightness: Range = (0.0, 0.0)
    gamma: Range = (1.0, 1.0)
    noise: Range = (0.0, 0.0)
    blur: Range = (0.0, 0.0)
    blur_along: Range = (0.0, 0.0)
    blur_across: Range = (0.0, 0.0)

    def __attrs_post_init__(self) -> None:
        if self.defer not in ("none", "blur", "all"):
            raise JobError(f"defer must be 'none', 'blur' or 'all', not {self.defer!r}")
        for name, (least, most) in _BOUNDS.items():
            given = getattr(self, name)
            try:
                low, high = map(float, given)
            except (TypeError, ValueError):
                low = high = math.nan
            if not (least <= low <= high <= most and math.isfinite(high - low)):
                raise JobError(
                    f"ValueAugmentation's {name} must be a finite (low, high) within "
                    f"[{least:g}, {most:g}], not {given!r}"
                )
            object.__setattr__(self, name, (low, high))
        if self.blur_along[1] and not self.blur_across[1]:
            raise JobError(
                "blur_along needs blur_across too, such as (0.3, 0.6): a line with no width "
                "misses nearly every voxel"
            )

    @property
    def deferred_field(self) -> Key | None:
        return None if self.defer == "none" else self.volume

    def in_worker(self, sample: Any, seed: int) -> Any:
        return values.in_worker(self, sample, seed)

    def on_device(self, batch: Any, descriptors: Any) -> Any:
        return values.on_device(self, batch, descriptors)
