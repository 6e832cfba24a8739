import torch

RANGES = {
    "contrast": (0.5, 2),
    "brightness": (-1, 1),
    "gamma": (0.5, 2),
    "noise": (0.1, 0.3),
    "blur": (0.2, 1),
    "blur_along": (0.5, 1.5),
    "blur_across": (0.3, 0.6),
}


class Volumes:
    """Three of these are large enough to go to the preparation thread, and two are not."""

    def __init__(self, length=40):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        volume = torch.randint(1, 256, (1, 44, 48, 50), dtype=torch.uint8, generator=generator)
        valid = torch.ones(44, 48, 50, dtype=torch.bool)
        valid[: 1 + index % 9] = False
        return {"volume": volume * valid, "valid": valid, "index": index}
