import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import tenure
from tenure.extras.augmentation import blur

SIGMAS = [0.0, 0.4, 1.0, 2.3, 6.0]  # The last is wider than the volume.
DIRECTIONS = [(1, 0, 0), (0, -3, 0), (1, 2, -2), (1e-200, 1e-200, 0), (0.2, -1, 5)]
ALONG, ACROSS = [0.0, 2.0, 1.5, 1.0, 4.0], [0.0, 0.3, 0.6, 1.4, 0.5]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture
def volumes():
    return torch.randn(5, 2, 7, 9, 12, generator=torch.Generator().manual_seed(0))


@pytest.fixture(params=["as on the CPU", "as on a GPU"])
def formulation(request, monkeypatch):
    if request.param == "as on a GPU":
        monkeypatch.setattr(blur, "shifted_sums", blur.separable_convolutions)
        monkeypatch.setattr(blur, "fourier", blur.grouped_convolutions)


def oriented_gaussian(direction, along, across):
    unit = np.array(direction) / np.abs(direction).max()
    unit /= np.linalg.norm(unit)
    covariance = across**2 * np.eye(3) + (along**2 - across**2) * np.outer(unit, unit)
    radii = np.ceil(3 * np.sqrt(covariance.diagonal())).astype(int)
    offsets = np.moveaxis(np.indices(2 * radii + 1), 0, -1) - radii
    weights = np.exp(-0.5 * np.sum(offsets @ np.linalg.inv(covariance) * offsets, axis=-1))
    return weights / weights.sum()


@pytest.mark.parametrize("device", DEVICES)
def test_the_gaussian_blur_is_scipys(volumes, formulation, device):
    with torch.autocast(device):
        blurred = tenure.gaussian_blur_3d(volumes.to(device), SIGMAS).cpu()
    assert torch.equal(blurred[0], volumes[0])
    for result, volume, sigma in zip(blurred, volumes.numpy(), SIGMAS, strict=True):
        options = {"mode": "nearest", "radius": math.ceil(3 * sigma), "axes": (1, 2, 3)}
        np.testing.assert_allclose(
            result, ndimage.gaussian_filter(volume, sigma, **options), atol=2e-6
        )


@pytest.mark.parametrize("device", DEVICES)
def test_the_directional_blur_is_scipys(volumes, formulation, device):
    blurred = tenure.directional_blur_3d(volumes.to(device), DIRECTIONS, ALONG, ACROSS).cpu()
    assert torch.equal(blurred[0], volumes[0])
    for at in range(1, 5):
        kernel = oriented_gaussian(DIRECTIONS[at], ALONG[at], ACROSS[at])
        expected = ndimage.correlate(volumes[at].numpy(), kernel[None], mode="nearest")
        np.testing.assert_allclose(blurred[at], expected, atol=3e-6)


def test_kernels_that_share_a_convolution_keep_their_own_weights(volumes):
    directions = torch.tensor([(1, 1, 0), (1, -1, 0.6), (1, 1, -0.5), (-1, 1, 0.5), (1, 1, 0.6)])
    kernels = [blur.directional_kernel(each.double(), 1.5, 0.6) for each in directions]
    assert len(blur.group_kernels([kernel.shape for kernel in kernels])) == 1
    assert len({kernel.shape for kernel in kernels}) > 1
    torch.testing.assert_close(
        blur.grouped_convolutions(volumes, kernels), blur.fourier(volumes, kernels)
    )


def test_a_constant_volume_stays_constant_even_under_a_line_with_no_width(formulation):
    flat = torch.full((2, 1, 1, 4, 5), 3.0)
    torch.testing.assert_close(tenure.gaussian_blur_3d(flat, 1.0), flat)
    torch.testing.assert_close(tenure.directional_blur_3d(flat, (1, 1, 0), [2, 0], [0, 2]), flat)


@given(st.lists(st.tuples(*[st.integers(0, 6).map(lambda r: 2 * r + 1)] * 3), max_size=10))
def test_groups_are_greedy_largest_first_and_waste_at_most_a_quarter(shapes):
    def fits(members):
        box = np.max([shapes[at] for at in members], axis=0).prod()
        return box * len(members) <= 1.25 * sum(math.prod(shapes[at]) for at in members)

    left = sorted(range(len(shapes)), key=lambda at: (-math.prod(shapes[at]), at))
    for group in blur.group_kernels(shapes):
        assert group[0] == left[0]
        for place, candidate in enumerate(left):
            before = [at for at in group if at in left[:place]]
            assert (candidate in group) == fits([*before, candidate])
        left = [at for at in left if at not in group]
    assert not left


@pytest.mark.parametrize("sigma", [-1, math.nan, math.inf, 1e9])
def test_a_bad_sigma_is_named(volumes, sigma):
    bad = [1, 1, sigma, 1, 1]
    with pytest.raises(ValueError, match=r"sigmas\[2\] must be finite and from 0 to"):
        tenure.gaussian_blur_3d(volumes, bad)
    with pytest.raises(ValueError, match=r"sigmas_across\[2\]"):
        tenure.directional_blur_3d(volumes, DIRECTIONS, 1, bad)


def test_bad_directions_and_shapes_are_named(volumes):
    for direction in ((0, 0, 0), (1, math.nan, 0)):
        with pytest.raises(ValueError, match=r"directions\[0\] must be finite and not zero"):
            tenure.directional_blur_3d(volumes, direction, 1, 1)
    with pytest.raises(ValueError, match=r"sigmas must have shape \(5,\)"):
        tenure.gaussian_blur_3d(volumes, [1, 2])
    for wrong in (volumes[0], volumes.byte()):
        with pytest.raises(ValueError, match=r"floating-point \(N, C, D, H, W\)"):
            tenure.gaussian_blur_3d(wrong, 1)
