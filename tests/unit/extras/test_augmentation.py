"""The steps of a `ValueAugmentation` on single samples, and the recipes that it refuses."""

import math
import runpy

import numpy as np
import pytest
import torch
from augmenting import direct

import tenure
from harness import JOBS
from tenure.examples import brain_unet
from tenure.extras.augmentation.values import Draw, in_worker

DATA = runpy.run_path(JOBS / "volume_data.py")
RANGES, Volumes = DATA["RANGES"], DATA["Volumes"]
MODES = ["none", "blur", "all"]


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("defer", MODES)
def test_the_steps_come_in_order_over_the_voxels_that_the_mode_counts(defer):
    recipe = tenure.ValueAugmentation(valid="valid", defer=defer, **RANGES)
    sample, draw = Volumes()[8], Draw.of(recipe, 7)
    assert all(low <= getattr(draw, name) <= high for name, (low, high) in RANGES.items())
    counted = sample["valid"].numpy()[None] | (defer != "none")
    x = sample["volume"].numpy().astype(float)
    x = (x - x[counted].mean()) / x[counted].std() * draw.contrast + draw.brightness
    low, span = x[counted].min(), np.ptp(x[counted])
    x = np.clip((x - low) / span, 0, 1) ** draw.gamma * span + low
    generator = torch.Generator().manual_seed(int(draw.noise_seed))
    x = torch.tensor(x)[None] + draw.noise * torch.randn(x.shape, generator=generator)
    x = tenure.gaussian_blur_3d(x, draw.blur)
    x = tenure.directional_blur_3d(x, draw.direction, draw.blur_along, draw.blur_across)
    before = torch.get_rng_state()
    result = direct(recipe, sample, 7)
    torch.testing.assert_close(result, x[0].float() * torch.tensor(counted), atol=1e-4, rtol=0)
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(sample["volume"], Volumes()[8]["volume"])


@pytest.mark.parametrize("defer", MODES)
@pytest.mark.parametrize("valid", [True, False])
def test_constant_volumes_and_empty_masks_give_no_nan(defer, valid):
    recipe = tenure.ValueAugmentation(valid="valid", defer=defer, **RANGES)
    sample = {"volume": np.full((3, 4, 5), 7, np.uint8), "valid": np.full((3, 4, 5), valid)}
    result = direct(recipe, sample, 1)
    assert result.shape == (3, 4, 5)
    assert result.isfinite().all()


@pytest.mark.cuda
@pytest.mark.parametrize("defer", ["blur", "all"])
def test_cuda_agrees_with_the_cpu_apart_from_its_noise(defer):
    recipe = tenure.ValueAugmentation(defer=defer, **RANGES | {"noise": (0, 0)})
    results = [direct(recipe, Volumes()[3], 5, device) for device in ("cpu", "cuda")]
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"defer": "gpu"}, "defer must be"),
        ({"noise": (-1, 1)}, "noise must be a finite"),
        ({"gamma": (0, 1)}, "gamma must be"),
        ({"blur": (0, 1e6)}, "blur must be"),
        ({"contrast": (2, 1)}, "contrast must be"),
        ({"brightness": (0, math.inf)}, "brightness must be"),
        ({"noise": 0.1}, "noise must be"),
        ({"blur_along": (0, 1)}, "needs blur_across"),
        ({"volume": "image"}, r"no field 'image', only \['volume'"),
        ({"valid": "volume"}, "must be a boolean mask"),
        ({"volume": "index"}, r"must be \(D, H, W\)"),
    ],
)
def test_a_bad_recipe_is_refused_with_the_cause(options, words):
    with pytest.raises(tenure.JobError, match=words):
        in_worker(tenure.ValueAugmentation(**options), Volumes()[0], 0)


def test_the_brain_examples_crops_avoid_the_held_out_slab_and_mark_the_edge():
    crops = brain_unet.RandomCrops()
    rows = crops.corners[:, 1]
    assert ((rows + 32 <= 72) | (rows >= 104)).all()
    corner = crops.corners[crops.corners[:, 2].argmin()].tolist()
    crop = crops.crop(corner)
    assert corner[2] < 0
    assert crop["valid"].all(0).all(0).tolist() == [corner[2] + at >= 0 for at in range(32)]
    assert crop["volume"].dtype == torch.uint8
    assert not crop["volume"][0][~crop["valid"]].any()
    assert crops.labels.unique().tolist() == [0, 1, 2]
