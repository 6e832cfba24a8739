"""This module times the blurs of eight 64³ volumes on one thread, beside SciPy's."""

import math
import time
from collections.abc import Callable

import numpy as np
import torch
from scipy import ndimage, signal

import tenure
from tenure.extras.augmentation import blur


def contenders() -> dict[str, dict[str, Callable[[], object]]]:
    torch.set_num_threads(1)
    generator = torch.Generator().manual_seed(0)
    volumes = torch.randn(8, 1, 64, 64, 64, generator=generator)
    arrays, sigmas = volumes[:, 0].numpy(), torch.linspace(0.5, 1.5, 8).tolist()
    directions = torch.randn(8, 3, generator=generator, dtype=torch.float64)
    lines = [blur.gaussian_kernel(sigma) for sigma in sigmas]
    boxes = [
        blur.directional_kernel(d, s + 0.5, 0.5) for d, s in zip(directions, sigmas, strict=True)
    ]

    def by_fft(array: np.ndarray, box: torch.Tensor) -> np.ndarray:
        padded = np.pad(array, [(size // 2,) for size in box.shape], mode="edge")
        return signal.fftconvolve(padded, box.numpy(), mode="valid")

    def by_filter(array: np.ndarray, sigma: float) -> np.ndarray:
        return ndimage.gaussian_filter(array, sigma, mode="nearest", radius=math.ceil(3 * sigma))

    def by_correlation(array: np.ndarray, box: torch.Tensor) -> np.ndarray:
        return ndimage.correlate(array, box.numpy(), mode="nearest")

    along = [sigma + 0.5 for sigma in sigmas]
    return {
        "Gaussian blur, s": {
            "Tenure": lambda: tenure.gaussian_blur_3d(volumes, sigmas),
            "gaussian_filter": lambda: list(map(by_filter, arrays, sigmas)),
            "grouped conv3d": lambda: blur.separable_convolutions(volumes, lines),
        },
        "directional blur, s": {
            "Tenure": lambda: tenure.directional_blur_3d(volumes, directions, along, 0.5),
            "correlate": lambda: list(map(by_correlation, arrays, boxes)),
            "fftconvolve": lambda: list(map(by_fft, arrays, boxes)),
            "grouped conv3d": lambda: blur.grouped_convolutions(volumes, boxes),
        },
    }


def blurs(figures: dict[str, dict[str, list[float]]]) -> None:
    for measure, row in contenders().items():
        for name, work in row.items():
            work()
            started_s = time.perf_counter()
            work()
            figures[measure][name].append(time.perf_counter() - started_s)


def on_device(figures: dict[str, dict[str, list[float]]]) -> None:
    """Times the blurs on the GPU, if there is one, beside one thread of the CPU."""
    torch.set_num_threads(1)
    volumes, sigmas = torch.randn(8, 1, 64, 64, 64), torch.linspace(1, 2, 8).tolist()
    directions = torch.randn(8, 3)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for measure, work in {
        "Gaussian blur, s": lambda v: tenure.gaussian_blur_3d(v, sigmas),
        "directional blur, s": lambda v: tenure.directional_blur_3d(v, directions, sigmas, 0.5),
    }.items():
        for name, moved in {"the device": volumes.to(device), "one thread": volumes}.items():
            for _ in range(3):  # The first two only warm up.
                started_s = time.perf_counter()
                work(moved).sum().item()
            figures[measure][name].append(time.perf_counter() - started_s)
