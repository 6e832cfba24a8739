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

    Pass it as `Job(augment=...)`. Evaluation data is augmented only if the `Evaluation` has its
    own. To change it in a live run, use `tenure replace --data`.

    ```python
    augment = tenure.ValueAugmentation(valid="mask", gamma=(0.8, 1.25), noise=(0, 0.1), blur=(0, 1))
    ```

    The volume is first brought to mean 0 and standard deviation 1 over all its channels, or to 0 if
    it is constant, and comes out as float32. The changes follow in the order below. Each amount is
    drawn uniformly from a `(low, high)` range, and the default ranges change nothing.

    The amounts and the noise come from the sample's own seed, so they do not depend on the order,
    the microbatch or a restart. The noise differs between the CPU and CUDA. On the CPU with an
    equal thread count, the whole result has the same bits under any split of the batch.

    Raises:
        JobError: A range is out of bounds, or `defer` is none of its three values.
    """

    volume: Key = "volume"
    """The key or position of the volume in a sample. It is (D, H, W) or (C, D, H, W)."""
    valid: Key | None = None
    """The key or position of a boolean mask of the valid voxels, which is never changed.

    With `defer="none"`, only those voxels count in the statistics, and the others end as zeros.
    """
    defer: Literal["none", "blur", "all"] = "none"
    """What runs on the training device, a batch at a time, instead of in the workers.

    With `"all"` the volume must be uint8, and travels as that. **The deferred modes give other
    values than the default,** since they ignore the mask: every voxel counts in the statistics, and
    none is zeroed. So use one recipe for training, evaluation and inference.

    The deferred part runs ahead of the loop, on a CUDA stream of its own, in float32 with autocast
    off. After a custom `collate`, which must stack the volumes in order, it runs in the loop's
    thread. Its time is `augmentation` in the status; on a GPU that is the time to launch the work.
    """
    contrast: Range = (1.0, 1.0)
    """The factor that the values are multiplied by."""
    brightness: Range = (0.0, 0.0)
    """The amount that is then added."""
    gamma: Range = (1.0, 1.0)
    """The power that the values are raised to, while they are scaled to the range from 0 to 1."""
    noise: Range = (0.0, 0.0)
    """The standard deviation of added Gaussian noise."""
    blur: Range = (0.0, 0.0)
    """The sigma of an isotropic Gaussian blur, in voxels."""
    blur_along: Range = (0.0, 0.0)
    """The sigma of an oriented blur along a uniformly random direction."""
    blur_across: Range = (0.0, 0.0)
    """The sigma of that same blur across the direction. `blur_along` needs it."""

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
