"""Gaussian blurs of a batch of volumes, each sample with its own kernel.

On a GPU a batch is a few grouped convolutions. The CPU's grouped `conv3d` is slow, so there the
same kernels are applied one sample at a time, by shifted sums or through the FFT.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

MOST_SIGMA = 256.0
MOST_DIRECTIONAL_SIGMA = 32.0  # Its kernel is a box, and grows with the cube.

_MOST_PADDED_WORK = 1.25
_THINNEST = 1e-6  # A sigma of 0, in a form that can be divided by.

Apply = Callable[[Tensor, list[Tensor]], Tensor]


def gaussian_blur_3d(volumes: Tensor, sigmas: Any) -> Tensor:
    """Blurs each `(C, D, H, W)` sample by its own sigma, in voxels, with replicated borders."""
    _check_volumes(volumes)
    values = _sigmas("sigmas", sigmas, len(volumes), MOST_SIGMA)
    kernels = [gaussian_kernel(sigma) for sigma in values]
    return _blur(volumes, kernels, shifted_sums if volumes.is_cpu else separable_convolutions)


def directional_blur_3d(
    volumes: Tensor, directions: Any, sigmas_along: Any, sigmas_across: Any
) -> Tensor:
    """Blurs each sample along its own (D, H, W) direction, of any length, and across it."""
    _check_volumes(volumes)
    count = len(volumes)
    along = _sigmas("sigmas_along", sigmas_along, count, MOST_DIRECTIONAL_SIGMA)
    across = _sigmas("sigmas_across", sigmas_across, count, MOST_DIRECTIONAL_SIGMA)
    vectors = _per_sample("directions", directions, (count, 3))
    for at, vector in enumerate(vectors):
        if not (vector.isfinite().all() and vector.any()):
            raise ValueError(f"directions[{at}] must be finite and not zero: {vector.tolist()}")
    kernels = list(map(directional_kernel, vectors, along, across))
    return _blur(volumes, kernels, fourier if volumes.is_cpu else grouped_convolutions)


def gaussian_kernel(sigma: float) -> Tensor:
    weights = (-0.5 * (_offsets(sigma) / max(sigma, _THINNEST)) ** 2).exp()
    return (weights / weights.sum()).float()


def directional_kernel(direction: Tensor, along: float, across: float) -> Tensor:
    unit = direction / direction.abs().max()  # So that the squares neither overflow nor vanish.
    unit = unit / unit.norm()
    spreads = (across**2 + (along**2 - across**2) * unit**2).clamp(min=0).sqrt()
    offsets = torch.stack(torch.meshgrid(*map(_offsets, spreads.tolist()), indexing="ij"), dim=-1)
    on_axis = (offsets * unit).sum(-1)
    off_axis = (offsets - on_axis[..., None] * unit).norm(dim=-1)
    distances = (on_axis / max(along, _THINNEST)) ** 2 + (off_axis / max(across, _THINNEST)) ** 2
    weights: Tensor = (-0.5 * distances).exp()
    return (weights / weights.sum()).float()


def group_kernels(shapes: Sequence[Sequence[int]]) -> list[list[int]]:
    """Which samples share a convolution, for which their kernels are padded to one box."""
    left = sorted(range(len(shapes)), key=lambda at: -math.prod(shapes[at]))
    groups = []
    while left:
        group = left[:1]
        rest: list[int] = []
        for candidate in left[1:]:
            members = [shapes[at] for at in (*group, candidate)]
            padded = math.prod(_box(members)) * len(members)
            fits = padded <= _MOST_PADDED_WORK * sum(map(math.prod, members))
            (group if fits else rest).append(candidate)
        groups.append(group)
        left = rest
    return groups


def separable_convolutions(volumes: Tensor, kernels: list[Tensor]) -> Tensor:
    for shape in ((-1, 1, 1), (1, -1, 1), (1, 1, -1)):
        volumes = _convolve(volumes, [kernel.view(shape) for kernel in kernels])
    return volumes


def grouped_convolutions(volumes: Tensor, kernels: list[Tensor]) -> Tensor:
    blurred = torch.empty_like(volumes)
    for group in group_kernels([kernel.shape for kernel in kernels]):
        blurred[group] = _convolve(volumes[group], [kernels[at] for at in group])
    return blurred


def shifted_sums(volumes: Tensor, kernels: list[Tensor]) -> Tensor:
    blurred = torch.empty_like(volumes)
    for at, kernel in enumerate(kernels):
        volume, weights, radius = volumes[at], kernel.tolist(), len(kernel) // 2
        for axis in (1, 2, 3):
            size, edges = volume.shape[axis], list(volume.shape)
            edges[axis] = radius
            first, last = (volume.narrow(axis, end, 1).expand(edges) for end in (0, size - 1))
            padded = torch.cat([first, volume, last], axis)
            volume = padded.narrow(axis, 0, size) * weights[0]
            for shift, weight in enumerate(weights[1:], 1):
                volume.add_(padded.narrow(axis, shift, size), alpha=weight)
        blurred[at] = volume
    return blurred


def fourier(volumes: Tensor, kernels: list[Tensor]) -> Tensor:
    blurred = torch.empty_like(volumes)
    for at, kernel in enumerate(kernels):
        padded = _replicate(volumes[at], kernel.shape)
        sizes = [_quick_size(size) for size in padded.shape[1:]]
        spectrum = torch.fft.rfftn(padded, sizes) * torch.fft.rfftn(kernel.to(padded.dtype), sizes)
        # Only what has wrapped round is cut off, and the kernel is its own mirror image.
        window = map(slice, (size - 1 for size in kernel.shape), padded.shape[1:])
        blurred[at] = torch.fft.irfftn(spectrum, sizes)[(slice(None), *window)]
    return blurred


def _blur(volumes: Tensor, kernels: list[Tensor], apply: Apply) -> Tensor:
    chosen = [at for at, kernel in enumerate(kernels) if kernel.numel() > 1]
    if not chosen or not volumes.numel():
        return volumes.clone()
    whole = len(chosen) == len(volumes)
    precise = torch.promote_types(volumes.dtype, torch.float32)
    with torch.autocast(volumes.device.type, enabled=False):
        part = (volumes if whole else volumes[chosen]).to(precise)
        part = apply(part, [kernels[at] for at in chosen]).to(volumes.dtype)
    if whole:
        return part
    blurred = volumes.clone()
    blurred[chosen] = part
    return blurred


def _convolve(volumes: Tensor, kernels: list[Tensor]) -> Tensor:
    """One convolution with a group for each sample and channel. Smaller kernels are centred."""
    box, channels = _box([kernel.shape for kernel in kernels]), volumes.shape[1]
    centred = [
        pad(
            kernel,
            _margins([outer - inner for outer, inner in zip(box, kernel.shape, strict=True)]),
        )
        for kernel in kernels
    ]
    weights = torch.stack(centred).repeat_interleave(channels, 0)[:, None].to(volumes)
    padded = _replicate(volumes.flatten(0, 1), box)[None]
    # `conv3d`, with TF32 off for this call alone: the global switch is the training loop's too.
    ones, zeros = [1, 1, 1], [0, 0, 0]
    blurred = torch._convolution(
        padded,
        weights,
        None,
        ones,
        zeros,
        ones,
        False,
        zeros,
        len(weights),
        False,
        True,
        True,
        False,
    )
    return blurred.reshape(volumes.shape)


def _replicate(volume: Tensor, box: Sequence[int]) -> Tensor:
    return pad(volume, _margins([size - 1 for size in box]), mode="replicate")


def _margins(extra: Sequence[int]) -> list[int]:
    return [size // 2 for size in reversed(extra) for _ in "lr"]


def _box(shapes: Sequence[Sequence[int]]) -> list[int]:
    return [max(sizes) for sizes in zip(*shapes, strict=True)]


def _offsets(sigma: float) -> Tensor:
    radius = math.ceil(3 * sigma)
    return torch.arange(-radius, radius + 1, dtype=torch.float64, device="cpu")


def _quick_size(size: int) -> int:
    """The next length whose only prime factors are 2, 3 and 5."""
    while pow(30, size.bit_length(), size):
        size += 1
    return size


def _check_volumes(volumes: Tensor) -> None:
    if not isinstance(volumes, Tensor) or volumes.ndim != 5 or not volumes.is_floating_point():
        given = (
            f"{volumes.dtype} {tuple(volumes.shape)}"
            if isinstance(volumes, Tensor)
            else type(volumes)
        )
        raise ValueError(f"volumes must be a floating-point (N, C, D, H, W) tensor, not {given}")


def _per_sample(name: str, values: Any, shape: tuple[int, ...]) -> Tensor:
    tensor = torch.as_tensor(values, dtype=torch.float64, device="cpu").detach()
    if tensor.shape not in (shape, shape[1:]):
        raise ValueError(
            f"{name} must have shape {shape} or {shape[1:]}, not {tuple(tensor.shape)}"
        )
    return tensor.expand(shape)


def _sigmas(name: str, values: Any, count: int, most: float) -> list[float]:
    sigmas: list[float] = _per_sample(name, values, (count,)).tolist()
    for at, sigma in enumerate(sigmas):
        if not 0 <= sigma <= most:
            raise ValueError(f"{name}[{at}] must be finite and from 0 to {most:g} voxels: {sigma}")
    return sigmas
