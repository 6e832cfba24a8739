"""The plain way to augment a sample, against which the real data path is compared."""

from torch.utils.data import default_collate

from tenure.extras.augmentation.values import in_worker, on_device


def direct(recipe, sample, seed, device="cpu"):
    """One sample on its own, through no slot and no queue."""
    made = in_worker(recipe, sample, seed)
    if recipe.defer == "none":
        return made["volume"]
    batch, descriptors = default_collate([made])
    batch["volume"] = batch["volume"].to(device)
    return on_device(recipe, batch, descriptors)["volume"][0].cpu()
