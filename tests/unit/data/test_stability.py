"""A stored run continues bit for bit only while these values stay as they are."""

import random

import numpy as np

from tenure.data.order import permute
from tenure.data.sample_seeds import SampleSeeder
from tenure.data.seeds import derive


def test_seeds_shuffles_and_a_samples_draws_are_those_of_checkpoint_format_1():
    key, places = derive(0, "order", 0), np.arange(3, dtype=np.uint64)
    assert key == 4188667365335418757
    assert permute(places, 100, key).tolist() == [16, 34, 93]
    assert permute(places, 10**9, key).tolist() == [612742767, 932254846, 148813082]
    SampleSeeder().seed(key)
    assert (random.getrandbits(32), np.random.randint(2**31)) == (3475108829, 201894000)
