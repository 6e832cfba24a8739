"""This module carries out a `ValueAugmentation`, partly in the worker and partly on the device.

The worker always draws the sample's random amounts, as a `Draw`. If any work is deferred, it
returns the pair (sample, descriptor), where the descriptor is that `Draw` as a tensor. The consumer
takes the pairs apart again, and gives the batch and its descriptors to `on_device`.
"""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from tenure.data.fields import field, with_field
from tenure.data.seeds import derive, scramble
from tenure.extras.augmentation.blur import directional_blur_3d, gaussian_blur_3d
from tenure.job.errors import JobError

_RANGED = ("contrast", "brightness", "gamma", "noise", "blur", "blur_along", "blur_across")
"""The recipe has a range for each of these. They are the first fields of a `Draw`, in order."""


class Recipe(Protocol):
    """A `Recipe` is what this module reads of a `ValueAugmentation`, whose module imports this one.

    It also has a `(low, high)` range under each name in `_RANGED`.
    """

    @property
    def volume(self) -> str | int: ...

    @property
    def valid(self) -> str | int | None: ...

    @property
    def defer(self) -> str: ...


class Draw(NamedTuple):
    """A `Draw` is all the random amounts of one sample. Each field's position fixes its bits."""

    contrast: float
    brightness: float
    gamma: float
    noise: float
    blur: float
    blur_along: float
    blur_across: float
    height: float
    """A uniform height and a uniform `turn` round the axis give a uniform point on the sphere."""
    turn: float
    noise_seed: float
    """A whole number below 2**53, which float64 holds exactly."""

    @classmethod
    def of(cls, recipe: Recipe, seed: int) -> "Draw":
        """Draws the amounts from the sample's seed alone, without touching any generator."""
        words = scramble(np.arange(len(cls._fields), dtype=np.uint64), derive("augment", seed))
        *wholes, noise_seed = (words >> np.uint64(11)).tolist()  # Each is below 2**53.
        ranges = [getattr(recipe, name) for name in _RANGED] + [(-1, 1), (0, math.tau)]
        amounts = [
            low + (high - low) * whole / 2**53
            for (low, high), whole in zip(ranges, wholes, strict=True)
        ]
        return cls._make([*amounts, noise_seed])

    @property
    def direction(self) -> tuple[float, float, float]:
        ring = math.sqrt(1 - self.height**2)
        return self.height, ring * math.cos(self.turn), ring * math.sin(self.turn)


def in_worker(recipe: Recipe, sample: Any, seed: int) -> Any:
    """Returns the augmented sample or, if any work is deferred, the pair (sample, descriptor)."""
    volume, valid = _fields(recipe, sample)
    draw = Draw.of(recipe, seed)
    if recipe.defer == "none":
        volume = _float_copy(volume)
        _change_values(volume, valid, draw)
        volume = _blur(volume[None], [draw])[0]
        if valid is not None:
            volume.masked_fill_(~valid, 0)
        return with_field(sample, recipe.volume, volume)
    if recipe.defer == "blur":
        volume = _float_copy(volume)
        _change_values(volume, None, draw)
        sample = with_field(sample, recipe.volume, volume)
    elif volume.dtype != torch.uint8:
        raise JobError(
            f"defer='all' carries the volume as uint8, but {recipe.volume!r} is {volume.dtype}; "
            "store it as uint8, or use defer='blur'"
        )
    return sample, torch.tensor(draw, dtype=torch.float64, device="cpu")


def on_device(recipe: Recipe, batch: Any, descriptors: Tensor) -> Any:
    """Does the deferred work on a batch, whose volumes it may change in place.

    It uses no global generator, so it can run ahead of the training loop, in another thread.
    """
    volumes, draws = field(batch, recipe.volume), [Draw(*row) for row in descriptors.tolist()]
    if not isinstance(volumes, Tensor) or volumes.ndim not in (4, 5) or len(volumes) != len(draws):
        raise JobError(f"collate must stack the samples' {recipe.volume!r}, in their order")
    with torch.no_grad(), torch.autocast(volumes.device.type, enabled=False):
        volumes = volumes.float()
        if recipe.defer == "all":
            for volume, draw in zip(volumes, draws, strict=True):
                _change_values(volume, None, draw)
        return with_field(batch, recipe.volume, _blur(volumes, draws))


def _change_values(volume: Tensor, valid: Tensor | None, draw: Draw) -> None:
    """Normalises a volume in place, and applies the contrast, brightness, gamma and noise.

    With a mask, only the valid voxels count in the statistics.
    """

    def counted() -> Tensor:
        return volume if valid is None else volume[valid.expand_as(volume)]

    if valid is not None and not valid.any():
        return
    deviation, mean = torch.std_mean(counted(), correction=0)
    volume.sub_(mean).mul_(torch.where(deviation > 0, draw.contrast / deviation, 0))
    volume.add_(draw.brightness)
    if draw.gamma != 1:
        low, high = counted().aminmax()
        span = (high - low).clamp(min=1e-12)
        volume.sub_(low).div_(span).clamp_(0, 1).pow_(draw.gamma).mul_(span).add_(low)
    if draw.noise:
        generator = torch.Generator(volume.device).manual_seed(int(draw.noise_seed))
        volume.add_(torch.empty_like(volume).normal_(generator=generator), alpha=draw.noise)


def _blur(volumes: Tensor, draws: list[Draw]) -> Tensor:
    """Applies both blurs to a batch of volumes, which may lack the axis of channels."""
    blurred = volumes if volumes.ndim == 5 else volumes[:, None]
    if any(draw.blur for draw in draws):
        blurred = gaussian_blur_3d(blurred, [draw.blur for draw in draws])
    if any(draw.blur_along or draw.blur_across for draw in draws):
        blurred = directional_blur_3d(
            blurred,
            directions=[draw.direction for draw in draws],
            sigmas_along=[draw.blur_along for draw in draws],
            sigmas_across=[draw.blur_across for draw in draws],
        )
    return blurred.reshape(volumes.shape)


def _fields(recipe: Recipe, sample: Any) -> tuple[Tensor, Tensor | None]:
    """Returns the sample's volume and its mask as tensors, after checking their shapes."""
    volume = _as_tensor(field(sample, recipe.volume))
    if volume.ndim not in (3, 4):
        shape = tuple(volume.shape)
        raise JobError(f"{recipe.volume!r} must be (D, H, W) or (C, D, H, W), not {shape}")
    if recipe.valid is None:
        return volume, None
    valid = _as_tensor(field(sample, recipe.valid))
    shapes: list[tuple[int, ...]] = [volume.shape, volume.shape[-3:]]
    if volume.ndim == 4:
        shapes.append((1, *volume.shape[-3:]))
    if valid.dtype != torch.bool or valid.shape not in shapes:
        raise JobError(
            f"{recipe.valid!r} must be a boolean mask of the volume's {tuple(volume.shape[-3:])}, "
            f"not {valid.dtype} {tuple(valid.shape)}"
        )
    return volume, valid


def _float_copy(volume: Tensor) -> Tensor:
    """Copies even a float32 volume, since the dataset may hold on to the original."""
    return volume.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else torch.from_numpy(np.array(value, order="C"))
