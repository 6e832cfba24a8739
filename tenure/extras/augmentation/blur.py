"""This module blurs a batch of volumes, with a Gaussian kernel of its own for each sample.

On a GPU, a batch takes a few grouped convolutions. The CPU's grouped `conv3d` is slow, so there the
same kernels are applied one sample at a time, by shifted sums or through the FFT.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

MOST_SIGMA = 256.0
MOST_DIRECTIONAL_SIGMA = 32.0  # This kernel is a 3D box, so it grows with the cube of sigma.

_MOST_PADDED_WORK = 1.25
_THINNEST = 1e-6  # This stands in for a sigma of 0, which cannot be divided by.

Apply = Callable[[Tensor, list[Tensor]], Tensor]
"""One way to apply kernels. It takes `(N, C, D, H, W)` volumes and a kernel for each sample."""


def gaussian_blur_3d(volumes: Tensor, sigmas: Any) -> Tensor:
    """Blurs each sample of a batch with an isotropic Gaussian of its own.

    The kernel is normalised, and cut at `ceil(3 * sigma)` voxels. Borders are replicated, so a
    kernel may be wider than the volume. The work is done in at least float32, whatever autocast
    says. On a GPU it is three grouped 1D convolutions, and on the CPU it is shifted sums.

    Args:
        volumes: A floating-point tensor of shape `(N, C, D, H, W)`, on any device.
        sigmas: One sigma for all samples, or `N` of them, in voxels from 0 to 256. A sigma of 0
            leaves its sample as it is.

    Returns:
        A new tensor with the shape, dtype and device of `volumes`.

    Raises:
        ValueError: An argument has the wrong shape or dtype, or a sigma is out of range.
    """
    _check_volumes(volumes)
    values = _sigmas("sigmas", sigmas, len(volumes), MOST_SIGMA)
    kernels = [gaussian_kernel(sigma) for sigma in values]
    return _blur(volumes, kernels, shifted_sums if volumes.is_cpu else separable_convolutions)


def directional_blur_3d(
    volumes: Tensor, directions: Any, sigmas_along: Any, sigmas_across: Any
) -> Tensor:
    """Blurs each sample of a batch with a Gaussian that is oriented along a direction of its own.

    Borders and precision are as in `gaussian_blur_3d`. Each argument after the first is either one
    value for all samples, or `N` of them. The kernel is computed in float64, in a box that reaches
    `ceil(3 * sigma)` of its spread on each axis.

    A GPU runs one grouped convolution for each group of samples, whose kernels are padded to one
    size while that adds at most a quarter to the work. The CPU uses the FFT, which is faster there.

    Args:
        volumes: A floating-point tensor of shape `(N, C, D, H, W)`, on any device.
        directions: Vectors in (D, H, W) order, of any length but zero.
        sigmas_along: The sigma along the direction, in voxels from 0 to 32.
        sigmas_across: The sigma at right angles to the direction, in voxels from 0 to 32.

    Returns:
        A new tensor with the shape, dtype and device of `volumes`.

    Raises:
        ValueError: An argument has the wrong shape or dtype, a sigma is out of range, or a
            direction is zero or not finite.
    """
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
    """Returns a normalised 1D kernel, which is applied along each of the three axes in turn."""
    weights = (-0.5 * (_offsets(sigma) / max(sigma, _THINNEST)) ** 2).exp()
    return (weights / weights.sum()).float()


def directional_kernel(direction: Tensor, along: float, across: float) -> Tensor:
    """Returns a normalised 3D kernel, in a box that reaches three sigmas along each axis."""
    unit = direction / direction.abs().max()  # This keeps the squares in the norm within range.
    unit = unit / unit.norm()
    spreads = (across**2 + (along**2 - across**2) * unit**2).clamp(min=0).sqrt()
    offsets = torch.stack(torch.meshgrid(*map(_offsets, spreads.tolist()), indexing="ij"), dim=-1)
    on_axis = (offsets * unit).sum(-1)
    off_axis = (offsets - on_axis[..., None] * unit).norm(dim=-1)
    distances = (on_axis / max(along, _THINNEST)) ** 2 + (off_axis / max(across, _THINNEST)) ** 2
    weights: Tensor = (-0.5 * distances).exp()
    return (weights / weights.sum()).float()


def group_kernels(shapes: Sequence[Sequence[int]]) -> list[list[int]]:
    """Divides the samples, by index, into groups that can each share one convolution.

    A group's kernels are padded to one box, which wastes work on the smaller ones. So, beginning
    with the largest, a kernel joins a group only while padding adds at most a quarter to its work.
    """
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
    """Applies 1D kernels on a GPU, with one grouped convolution for each axis."""
    for shape in ((-1, 1, 1), (1, -1, 1), (1, 1, -1)):
        volumes = _convolve(volumes, [kernel.view(shape) for kernel in kernels])
    return volumes


def grouped_convolutions(volumes: Tensor, kernels: list[Tensor]) -> Tensor:
    """Applies 3D kernels on a GPU, with one grouped convolution for each group of similar size."""
    blurred = torch.empty_like(volumes)
    for group in group_kernels([kernel.shape for kernel in kernels]):
        blurred[group] = _convolve(volumes[group], [kernels[at] for at in group])
    return blurred


def shifted_sums(volumes: Tensor, kernels: list[Tensor]) -> Tensor:
    """Applies 1D kernels on the CPU, as a weighted sum of shifted views along each axis."""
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
    """Applies 3D kernels on the CPU, as a product of spectra."""
    blurred = torch.empty_like(volumes)
    for at, kernel in enumerate(kernels):
        padded = _replicate(volumes[at], kernel.shape)
        sizes = [_fast_fft_size(size) for size in padded.shape[1:]]
        spectrum = torch.fft.rfftn(padded, sizes) * torch.fft.rfftn(kernel.to(padded.dtype), sizes)
        # The product is a circular convolution, so the window leaves out what has wrapped round.
        # The kernel is its own mirror image, so the result is the same as that of `conv3d`.
        window = map(slice, (size - 1 for size in kernel.shape), padded.shape[1:])
        blurred[at] = torch.fft.irfftn(spectrum, sizes)[(slice(None), *window)]
    return blurred


def _blur(volumes: Tensor, kernels: list[Tensor], apply: Apply) -> Tensor:
    """Applies the kernels in at least float32. A sample whose kernel is one voxel is
    only copied.
    """
    chosen = [at for at, kernel in enumerate(kernels) if kernel.numel() > 1]
    if not chosen or not volumes.numel():
        return volumes.clone()
    whole = len(chosen) == len(volumes)
    precise = torch.promote_types(volumes.dtype, torch.float32)
    with torch.autocast(volumes.device.type, enabled=False):
        result = (volumes if whole else volumes[chosen]).to(precise)
        result = apply(result, [kernels[at] for at in chosen]).to(volumes.dtype)
    if whole:
        return result
    blurred = volumes.clone()
    blurred[chosen] = result
    return blurred


def _convolve(volumes: Tensor, kernels: list[Tensor]) -> Tensor:
    """Runs one convolution that has a group for each sample and channel."""
    box, channels = _box([kernel.shape for kernel in kernels]), volumes.shape[1]
    centred = []
    for kernel in kernels:
        extra = [outer - inner for outer, inner in zip(box, kernel.shape, strict=True)]
        centred.append(pad(kernel, _margins(extra)))
    weights = torch.stack(centred).repeat_interleave(channels, 0)[:, None].to(volumes)
    padded = _replicate(volumes.flatten(0, 1), box)[None]
    # This is `conv3d` with TF32 off for this call alone. The global switch will not do, since the
    # training loop may be using it in another thread.
    blurred = torch._convolution(
        padded,
        weights,
        bias=None,
        stride=[1, 1, 1],
        padding=[0, 0, 0],
        dilation=[1, 1, 1],
        transposed=False,
        output_padding=[0, 0, 0],
        groups=len(weights),
        benchmark=False,
        deterministic=True,
        cudnn_enabled=True,
        allow_tf32=False,
    )
    return blurred.reshape(volumes.shape)


def _replicate(volume: Tensor, box: Sequence[int]) -> Tensor:
    """Pads a volume with copies of its borders, by as much as a kernel of shape `box` needs."""
    return pad(volume, _margins([size - 1 for size in box]), mode="replicate")


def _margins(extra: Sequence[int]) -> list[int]:
    """Splits each axis's extra size between its two sides, in the order that `pad` takes."""
    margins = []
    for size in reversed(extra):
        margins += [size // 2, size // 2]
    return margins


def _box(shapes: Sequence[Sequence[int]]) -> list[int]:
    """Returns the smallest shape that holds each of these."""
    return [max(sizes) for sizes in zip(*shapes, strict=True)]


def _offsets(sigma: float) -> Tensor:
    radius = math.ceil(3 * sigma)
    return torch.arange(-radius, radius + 1, dtype=torch.float64, device="cpu")


def _fast_fft_size(size: int) -> int:
    """Returns the next length whose only prime factors are 2, 3 and 5, for which FFTs are fast."""
    # Exactly those lengths divide a high enough power of 2 * 3 * 5.
    while pow(30, size.bit_length(), size):
        size += 1
    return size


def _check_volumes(volumes: object) -> None:
    if not isinstance(volumes, Tensor):
        given = str(type(volumes))
    elif volumes.ndim != 5 or not volumes.is_floating_point():
        given = f"{volumes.dtype} {tuple(volumes.shape)}"
    else:
        return
    raise ValueError(f"volumes must be a floating-point (N, C, D, H, W) tensor, not {given}")


def _per_sample(name: str, values: Any, shape: tuple[int, ...]) -> Tensor:
    """Returns an argument in this shape. A single value is repeated for every sample."""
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
