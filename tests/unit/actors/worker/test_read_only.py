"""Which datasets are known to do nothing but read, and so may get threads or go unseeded."""

import collections
import dataclasses
import functools
import heapq
import io
import itertools
import json
import os
import pickle
import random
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import urllib3
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from tenure.actors.worker.read_only import doubt_about

SEEN = []
LAST = None
Row = collections.namedtuple("Row", "key label")


class Rare(Dataset[int]):
    """Only a load that no check will ever have tried calls `late`."""

    def __init__(self, late=None, held=None):
        self.late, self.held, self.keys, self.work = late, held, [], np.zeros(4)
        self.note("a")

    def note(self, key):
        self.keys.append(key)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.late(self) if index > 10**9 else torch.ones(2).mul_(index)


class Waits(Rare):
    def __getitem__(self, index):
        time.sleep(0.02)
        return super().__getitem__(index).clone()


@dataclasses.dataclass
class Record:
    pixels: torch.Tensor
    labels: list = dataclasses.field(default_factory=list)


class Store:
    def __init__(self):
        self.pool, self.address = urllib3.PoolManager(), "http://127.0.0.1"

    def fetch(self, key):
        for tries in range(3):
            try:
                return self.pool.request("GET", f"{self.address}/{key}", timeout=5).data
            except urllib3.exceptions.HTTPError:
                time.sleep(2**tries)
        raise OSError(key)


class Bucket(Dataset):
    def __init__(self):
        self.store, self.rows = Store(), [Row(f"{n}.jpg", n) for n in range(300)]
        self.mean, self.root = torch.zeros(3, 1, 1), Path("labels")

    def load(self, key):
        return Image.open(io.BytesIO(self.store.fetch(key))).convert("RGB")

    def __getitem__(self, index: int) -> Record:
        if index < 0:
            index += len(self.rows)
        image = self.load(self.rows[index].key).resize((8, 8), Image.Resampling.NEAREST)
        pixels: torch.Tensor = torch.from_numpy(np.array(image)).permute(2, 0, 1).float()
        pixels /= 255
        with open(os.path.join(self.root, "all.json")) as file:
            labels = json.load(file)
        labels.append(np.maximum(self.rows[index].label, 0))
        return Record(pixels - self.mean, labels)


class Boto(Rare):
    def __getitem__(self, index):
        body = self.held.get_object(Bucket="data", Key=self.keys[index])["Body"].read()
        sample = {"tokens": np.frombuffer(body, np.uint16).astype(np.int64)}
        sample["length"] = int.from_bytes(body[:4], "little")
        return sample


READING = {
    "tensors": lambda: Subset(ConcatDataset([TensorDataset(torch.ones(4, 2))]), range(2)),
    "a list": lambda: [{"text": "a", "ids": np.ones(2)}] * 300,
    "waits": lambda: Waits(lambda data: data.work + 1),
    "an object store": Bucket,
    "boto3's calls": Boto,
}


@pytest.mark.parametrize("name", READING)
def test_an_ordinary_dataset_only_reads(name):
    assert doubt_about(READING[name]()) is None


def borrows(buffer):
    buffer[0] = 1
    time.sleep(0.01)
    buffer[0] = 0


def adds(buffer):
    buffer += 1
    buffer -= 1


def through_a_view(data):
    view = np.asarray(data.work).reshape(2, 2)
    view[0] = 1


def through_a_new_list(data):
    buffers = [data.work]
    buffers[0] += 1


def in_one_branch(data):
    buffer = np.zeros(4)
    if data.keys:
        buffer = data.work
    buffer.fill(1)


def marks(data):
    data.current = 1


def remembers(data):
    global LAST
    LAST = data


@functools.cache
def scratch():
    return []


class Aliases:
    def copy(self):
        return SEEN


class Builds:
    def __init__(self):
        SEEN.append(self)


class Saves:
    def save(self, path):
        """It has the name of an image's method, which writes a file."""


class Counts(Rare):
    @property
    def late(self):
        return SEEN.pop()

    def __init__(self):
        pass


DOUBTFUL = {
    # Changes to what loads share, each with what the doubt must name.
    "an argument": (lambda data: borrows(data.work), None, "buffer[0]"),
    "an operator": (lambda data: adds(data.work), None, "buffer += 1"),
    "a view": (through_a_view, None, "view[0]"),
    "an item": (through_a_new_list, None, "buffers[0]"),
    "a branch": (in_one_branch, None, "fill"),
    "an attribute": (marks, None, "data.current"),
    "a global": (remembers, None, "global LAST"),
    "a method": (lambda data: data.note("b"), None, "append"),
    "a library's function": (lambda data: heapq.heappop(data.keys), None, "heappop"),
    "a class's method": (lambda data: list.append(data.keys, 1), None, "append"),
    "out": (lambda data: np.add(1, 1, out=data.work), None, "out="),
    "out, by position": (lambda data: np.add(1, 1, data.work), None, "np.add"),
    "a method's out": (lambda data: np.ones(4).clip(0, 1, data.work), None, "clip"),
    "out, in a partial": (None, functools.partial(torch.cat, out=torch.ones(1)), "in place"),
    "a cached function": (lambda data: scratch(), None, "_lru_cache_wrapper"),
    "a copy that is none": (lambda data: data.held.copy().append(1), Aliases(), "copy"),
    "a constructor": (lambda data: Builds(), None, "append"),
    "a property": (None, Counts(), "pop"),
    "a late item of a long list": (None, [None] * 999 + [{"f": marks}], "data.current"),
    "an iterator": (None, itertools.cycle([1]), "cycle"),
    "a lock": (None, threading.Lock(), "lock"),
    # Files that compiled code writes.
    "torch.save": (lambda data: torch.save(1, "scratch"), None, "save"),
    "torch.save, held": (None, torch.save, "save"),
    "tofile": (lambda data: data.work.tofile("scratch"), None, "tofile"),
    "a mapped file": (lambda data: np.load("scratch", mmap_mode="r+").fill(1), None, "mmap_mode"),
    "a descriptor": (lambda data: os.read(data.held, 1), 3, "read"),
    "a namesake": (lambda data: Image.open("a").save("scratch"), Saves(), "save"),
    "an upload": (
        lambda data: data.held.request("PUT", ""),
        urllib3.PoolManager(),
        "request",
    ),
    # Generators, and code that cannot be followed.
    "a draw": (lambda data: torch.ones(2).multinomial(1), None, "multinomial"),
    "a generator": (lambda data: torch.default_generator, None, "Generator"),
    "a held reader": (None, random.Random().getstate, "Random"),
    "a module": (None, random, "module"),
    "a name in a string": (lambda data: getattr(data, data.held), "keys", "getattr"),
    "a pickle": (lambda data: pickle.loads(data.held), b"", "loads"),
    "an unknown library": (lambda data: pytest.approx(1), None, "approx"),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_load_that_may_do_more_than_read_is_in_doubt(name):
    late, held, wanted = DOUBTFUL[name]
    assert wanted in (doubt_about(Rare(late, held)) or "no doubt")
