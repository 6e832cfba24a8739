"""The recipe's steps, and which of them run in the worker and which on the device.

In the deferred modes a worker's sample is the pair (sample, descriptor), where the descriptor is
the sample's `Draw` as a tensor. The preparation stage takes the pair apart again.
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


class Recipe(Protocol):
    """A `ValueAugmentation`. It also has a range for each of the first seven fields of a `Draw`."""

    @property
    def volume(self) -> str | int: ...

    @property
    def valid(self) -> str | int | None: ...

    @property
    def defer(self) -> str: ...


class Draw(NamedTuple):
    contrast: float
    brightness: float
    gamma: float
    noise: float
    blur: float
    blur_along: float
    blur_across: float
    height: float
    """With `turn`, a direction that is uniform on the sphere."""
    turn: float
    noise_seed: float
    """A whole number below 2**53, which float64 holds exactly."""

    @classmethod
    def of(cls, recipe: Recipe, seed: int) -> "Draw":
        words = scramble(np.arange(len(cls._fields), dtype=np.uint64), derive("augment", seed))
        *wholes, noise_seed = (words >> np.uint64(11)).tolist()
        ranges = [*(getattr(recipe, name) for name in cls._fields[:7]), (-1, 1), (0, math.tau)]
        pairs = zip(ranges, wholes, strict=True)
        return cls._make(
            [*(low + (high - low) * n / 2**53 for (low, high), n in pairs), noise_seed]
        )

    @property
    def direction(self) -> tuple[float, float, float]:
        ring = math.sqrt(1 - self.height**2)
        return self.height, ring * math.cos(self.turn), ring * math.sin(self.turn)


def in_worker(recipe: Recipe, sample: Any, seed: int) -> Any:
    volume, valid = _fields(recipe, sample)
    draw = Draw.of(recipe, seed)
    if recipe.defer == "all" and volume.dtype != torch.uint8:
        raise JobError(
            f"defer='all' carries the volume as uint8, but {recipe.volume!r} is {volume.dtype}; "
            "store it as uint8, or use defer='blur'"
        )
    if recipe.defer != "all":
        valid = valid if recipe.defer == "none" else None
        volume = volume.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        _change_values(volume, valid, draw)
        if recipe.defer == "none":
            volume = _blur(volume[None], [draw])[0]
            volume = volume if valid is None else volume.masked_fill_(~valid, 0)
        sample = with_field(sample, recipe.volume, volume)
    if recipe.defer == "none":
        return sample
    return sample, torch.tensor(draw, dtype=torch.float64, device="cpu")


def on_device(recipe: Recipe, batch: Any, descriptors: Tensor) -> Any:
    """The deferred part, for a batch that owns its tensors. It uses no global generator."""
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
    """Normalise, contrast, brightness, gamma and noise, in place."""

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
    blurred = volumes if volumes.ndim == 5 else volumes[:, None]
    if any(draw.blur for draw in draws):
        blurred = gaussian_blur_3d(blurred, [draw.blur for draw in draws])
    if any(draw.blur_along or draw.blur_across for draw in draws):
        columns = zip(*((d.direction, d.blur_along, d.blur_across) for d in draws), strict=True)
        blurred = directional_blur_3d(blurred, *columns)
    return blurred.reshape(volumes.shape)


def _fields(recipe: Recipe, sample: Any) -> tuple[Tensor, Tensor | None]:
    volume = _as_tensor(field(sample, recipe.volume))
    if volume.ndim not in (3, 4):
        shape = tuple(volume.shape)
        raise JobError(f"{recipe.volume!r} must be (D, H, W) or (C, D, H, W), not {shape}")
    if recipe.valid is None:
        return volume, None
    valid = _as_tensor(field(sample, recipe.valid))
    shapes = volume.shape, volume.shape[-3:], (1, *volume.shape[-3:])[-volume.ndim :]
    if valid.dtype != torch.bool or valid.shape not in shapes:
        raise JobError(
            f"{recipe.valid!r} must be a boolean mask of the volume's {tuple(volume.shape[-3:])}, "
            f"not {valid.dtype} {tuple(valid.shape)}"
        )
    return volume, valid


def _as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else torch.from_numpy(np.array(value, order="C"))
