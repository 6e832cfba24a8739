"""This job trains a small 3D U-Net to segment grey and white matter in random crops of a brain.

    pip install ".[examples]"
    tenure start examples/brain_unet.py -- --defer all

It shows `ValueAugmentation`, a dataset with no length, and targets that `prepare` builds on the
device. `--defer` chooses how much of the augmentation runs there too.

With `--defer all` its 300 steps take 82 s on two CPU cores. Dice on a held-out slab rises from 0.01
to 0.63 for grey matter, and from 0.33 to 0.80 for white.

The data is the MNI ICBM152 2009a template and its tissue maps, as nilearn ships them. They are the
work of Vladimir Fonov, Louis Collins and colleagues at the McConnell Brain Imaging Centre, Montreal
Neurological Institute, McGill University.
"""

import argparse
import functools
import importlib.util
import itertools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import tenure

SIDE = 32
# The template is symmetric from left to right, so the split runs from back to front.
HELD_OUT = range(72, 72 + SIDE)


def read(kind: str) -> Tensor:
    """Reads the scan ("t1"), or the map of grey ("gm") or white ("wm") matter, as uint8."""
    package = importlib.util.find_spec("nilearn")
    if package is None or package.origin is None:
        raise tenure.JobError('this example needs nilearn: pip install ".[examples]"')
    import nibabel

    name = f"mni_icbm152_{kind}_tal_nlin_sym_09a_converted.nii.gz"
    image: Any = nibabel.load(Path(package.origin).parent / "datasets" / "data" / name)
    return torch.from_numpy(np.ascontiguousarray(image.dataobj.get_unscaled()))


class Brain:
    """The scan, with a label for each voxel: 1 for grey matter, 2 for white, and 0 for the rest."""

    def __init__(self) -> None:
        volume, grey, white = map(read, ("t1", "gm", "wm"))
        # Cut off the empty margin, as stored scans often do, so that some crops reach the edge.
        brain = volume.nonzero()
        box = tuple(map(slice, brain.amin(0).tolist(), (brain.amax(0) + 1).tolist()))
        self.volume, grey, white = volume[box], grey[box], white[box]
        rest = 255 - grey.short() - white.short()
        self.labels = torch.where(grey > white, 1, 2).byte() * (grey.maximum(white) > rest)

    def crop(self, corner: list[int]) -> dict[str, Tensor]:
        """Cuts out a cube. Whatever lies beyond the scan's edge is zero, and not valid."""
        inside = tuple(
            slice(max(start, 0), min(start + SIDE, size))
            for start, size in zip(corner, self.volume.shape, strict=True)
        )
        target = tuple(
            slice(s.start - at, s.stop - at) for s, at in zip(inside, corner, strict=True)
        )
        volume, labels = torch.zeros(2, SIDE, SIDE, SIDE, dtype=torch.uint8)
        valid = torch.zeros(SIDE, SIDE, SIDE, dtype=torch.bool)
        volume[target] = self.volume[inside]
        labels[target] = self.labels[inside]
        valid[target] = True
        return {"volume": volume[None], "labels": labels, "valid": valid}


class RandomCrops(Brain):
    """The training data: endless crops, each centred on tissue and clear of the held-out slab."""

    def __init__(self) -> None:
        super().__init__()
        corners = self.labels[::2, ::2, ::2].nonzero() * 2 - SIDE // 2
        clear = (corners[:, 1] + SIDE <= HELD_OUT.start) | (corners[:, 1] >= HELD_OUT.stop)
        self.corners = corners[clear]

    def __getitem__(self, sample_id: int) -> dict[str, Tensor]:
        # Tenure seeds torch for each sample, so a sample ID always gets the same crop.
        return self.crop(self.corners[torch.randint(len(self.corners), ())].tolist())


class HeldOutSlab(Brain):
    """The evaluation data: crops that tile the held-out slab."""

    def __init__(self) -> None:
        super().__init__()
        tiles = itertools.product(*(range(0, size, SIDE) for size in self.volume.shape[::2]))
        self.corners = [[x, HELD_OUT.start, z] for x, z in tiles]

    def __len__(self) -> int:
        return len(self.corners)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return self.crop(self.corners[index])


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv3d(inputs, outputs, 3, padding=1),
        nn.GroupNorm(4, outputs),
        nn.ReLU(),
        nn.Conv3d(outputs, outputs, 3, padding=1),
        nn.GroupNorm(4, outputs),
        nn.ReLU(),
    )


class UNet(nn.Module):
    """A U-Net of three levels, which gives each voxel a logit for each of the three labels."""

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList([block(1, 8), block(8, 16), block(16, 32)])
        self.up = nn.ModuleList([block(48, 16), block(24, 8)])
        self.head = nn.Conv3d(8, 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for layer in self.down:
            x = layer(nn.functional.max_pool3d(x, 2) if skips else x)
            skips.append(x)
        for layer, skip in zip(self.up, reversed(skips[:-1]), strict=True):
            x = layer(torch.cat([nn.functional.interpolate(x, scale_factor=2.0), skip], dim=1))
        logits: Tensor = self.head(x)
        return logits


def make_target(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """Widens the labels on the device, so that the slots carry one byte for each and not eight."""
    return batch | {"target": batch["labels"].long().masked_fill(~batch["valid"], -100)}


def train(run: tenure.Run) -> None:
    model = UNet().to(run.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, max(run.total_steps, 1))
    net = run.parallel(model)

    def confusion(batch: dict[str, Tensor]) -> Tensor:
        """Counts the valid voxels by their true label (rows) and their predicted one."""
        pairs = 3 * batch["target"] + model(batch["volume"]).argmax(1)
        return torch.bincount(pairs[batch["valid"]], minlength=9).view(3, 3)

    def evaluate(evaluation: tenure.EvaluationPhase) -> None:
        counts = torch.stack(evaluation.map(confusion)).sum(0)
        dice = 2 * counts.diag() / (counts.sum(0) + counts.sum(1))
        run.log(dice_grey=dice[1], dice_white=dice[2])

    for step in run.steps(evaluate):
        for batch in step.microbatches():
            loss = nn.functional.cross_entropy(net(batch["volume"]), batch["target"])
            # The loss is a mean over valid voxels, so those are what a microbatch weighs.
            step.backward(loss, weight=batch["valid"].sum())
            run.log(loss=loss)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def job() -> tenure.Job:
    parser = argparse.ArgumentParser(description="Segment grey and white matter.")
    parser.add_argument("--defer", choices=["none", "blur", "all"], default="none")
    recipe = functools.partial(
        tenure.ValueAugmentation, valid="valid", defer=parser.parse_args().defer
    )
    return tenure.Job(
        train=train,
        data=RandomCrops,
        batch_size=4,
        steps=300,
        augment=recipe(
            contrast=(0.8, 1.25),
            brightness=(-0.2, 0.2),
            gamma=(0.8, 1.25),
            noise=(0, 0.1),
            blur=(0, 0.7),
            blur_along=(0, 1),
            blur_across=(0.2, 0.4),
        ),
        prepare=make_target,
        evaluation=tenure.Evaluation(
            data=HeldOutSlab,
            batch_size=5,
            every=50,
            initial=True,
            augment=recipe(),  # It only normalises.
            prepare=make_target,
        ),
    )


if __name__ == "__main__":
    job().main()
