"""The datasets that every contender loads, and how a stream of batches is timed.

Each sample is a new object, as it is when it comes from a file, but making it costs as little as it
can, so that the loader is what is measured. `Jpegs` is the exception.
"""

import io
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

LENGTH = 1 << 20
WORKERS = 2
WARM_S = 1.0


class Workload:
    batch_size = 64
    timed_s = 2.0

    def __len__(self) -> int:
        return LENGTH


class Volumes(Workload):
    """128³ uint8 volume and mask, batch 4"""

    batch_size = 4

    def __init__(self) -> None:
        self.volumes = torch.randint(0, 256, (8, 128, 128, 128), dtype=torch.uint8)
        self.masks = self.volumes > 127

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.volumes[index % 8].clone(), self.masks[index % 8].clone()


class Images(Workload):
    """3×224×224 float32, batch 64"""

    def __init__(self) -> None:
        self.images = torch.rand(32, 3, 224, 224)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.images[index % 32].clone(), index % 1000


class Tokens(Workload):
    """512 int64 tokens, batch 64"""

    def __init__(self) -> None:
        self.tokens = torch.randint(0, 50_000, (4096, 512))

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.tokens[index % 4096].clone()


class Jpegs(Workload):
    """JPEG decode and resize, batch 64"""

    timed_s = 4.0

    def __init__(self) -> None:
        from PIL import Image

        self.files = []
        for seed in range(16):
            coarse = np.random.default_rng(seed).integers(0, 256, (94, 125, 3), dtype=np.uint8)
            file = io.BytesIO()
            Image.fromarray(coarse).resize((500, 375)).save(file, "JPEG", quality=90)
            self.files.append(file.getvalue())

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        from PIL import Image

        image = Image.open(io.BytesIO(self.files[index % 16]))
        pixels = np.array(image.resize((224, 224), Image.Resampling.BILINEAR))
        return torch.from_numpy(pixels), index % 1000


class Stalls(Tokens):
    """2% of loads stall for 100 ms, batch 16"""

    batch_size = 16
    timed_s = 8.0

    def __init__(self) -> None:
        super().__init__()
        self.stalls = np.random.default_rng(0).random(LENGTH) < 0.02

    def __getitem__(self, index: int) -> torch.Tensor:
        if self.stalls[index]:
            time.sleep(0.1)
        return super().__getitem__(index)


WORKLOADS: dict[str, Any] = {
    kind.__name__.lower(): kind for kind in (Volumes, Images, Tokens, Jpegs, Stalls)
}


def samples_per_s(batches: Iterable[Any], workload: type[Workload]) -> float:
    warm_s = started_s = 0.0
    samples = 0
    for batch in batches:
        first = batch if isinstance(batch, torch.Tensor) else batch[0]
        now_s = time.perf_counter()
        warm_s = warm_s or now_s + WARM_S
        if not started_s:
            started_s = now_s if now_s > warm_s else 0.0
            continue
        samples += len(first)
        if now_s - started_s > workload.timed_s:
            return samples / (now_s - started_s)
    raise RuntimeError("the batches ran out")
