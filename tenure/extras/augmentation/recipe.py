"""This module has `ValueAugmentation`, with which a job declares how its volumes are augmented."""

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
    """Normalises a sample's 3D volume, and then changes its values by random amounts.

    Pass it as `Job(augment=...)` or `Evaluation(augment=...)`. The volume is first brought to mean
    0 and standard deviation 1, and comes out as float32. The changes follow in the order below.
    Each amount is drawn uniformly from a `(low, high)` range, by the sample's own seed, so a
    replayed step gets the same amounts. The default ranges change nothing.

    Args:
        volume: The key or position of the volume in a sample. It is (D, H, W) or (C, D, H, W).
        valid: The key or position of a boolean mask of the valid voxels, if there is one. With
            `defer="none"`, only those count in the statistics, and the others end as zeros.
        defer: What runs on the training device instead of in the workers: `"none"`, `"blur"` or
            `"all"`. With `"all"` the volume must be uint8, and travels as that. The deferred modes
            ignore the mask, so they give other values than the default does.
        contrast: The factor that the values are multiplied by.
        brightness: The amount that is then added.
        gamma: The power that the values are raised to, while they are scaled to [0, 1].
        noise: The standard deviation of added Gaussian noise.
        blur: The sigma of an isotropic Gaussian blur, in voxels.
        blur_along: The sigma of an oriented blur along a uniformly random direction.
        blur_across: The sigma of that same blur across the direction. `blur_along` needs it.

    Raises:
        JobError: A range is out of bounds, or `defer` is none of its three values.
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
        """The field that is changed on the device, or None if nothing is deferred."""
        return None if self.defer == "none" else self.volume

    def in_worker(self, sample: Any, seed: int) -> Any:
        """Does the worker's share of the work on one sample. Tenure calls this."""
        return values.in_worker(self, sample, seed)

    def on_device(self, batch: Any, descriptors: Any) -> Any:
        """Does the deferred share of the work on a batch. Tenure calls this."""
        return values.on_device(self, batch, descriptors)
