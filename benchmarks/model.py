"""This module has the training benchmarks' models and data, and writes the trace of their steps."""

import os
import posix
import time

import torch

BATCH_SIZE = 64


def make_data() -> torch.utils.data.TensorDataset:
    return torch.utils.data.TensorDataset(torch.randn(8192, 256), torch.randint(0, 10, (8192,)))


def make_model() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))


def make_heavy_model() -> torch.nn.Module:
    """Returns a model that takes over 50 ms a step."""
    convolutions = (torch.nn.Conv2d(c, 64, 3, padding=1) for c in (1, 64, 64, 64))
    layers = [layer for each in convolutions for layer in (each, torch.nn.ReLU())]
    head = torch.nn.Flatten(), torch.nn.Linear(64 * 256, 10)
    return torch.nn.Sequential(torch.nn.Unflatten(1, (1, 16, 16)), *layers, *head)


def trace(step: int) -> None:
    """Tells the driver that this process has finished a step."""
    # Tenure would cut the lost steps from a file that `open` had opened.
    file = posix.open(os.environ["BENCH_TRACE"], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    posix.write(file, f"{step} {os.getpid()} {time.monotonic()}\n".encode())
    posix.close(file)
