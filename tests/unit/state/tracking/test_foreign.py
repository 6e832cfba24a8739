"""Objects that are written in C come back, or are refused if the loop changes them."""

import array
import ctypes
import functools
import hashlib
import io
import operator
import re
import struct
import types
import zlib
from xml.etree import ElementTree

import pytest
import xxhash
from resuming import assert_resumes, begin

from tenure.job import wording
from tenure.job.errors import JobError


class Point(ctypes.Structure):
    _fields_ = (("x", ctypes.c_int), ("y", ctypes.c_double))


class Diverged(Exception):
    def __init__(self, step, loss):
        super().__init__(f"{step}: {loss}")
        self.step = step


def bump(point, number):
    point.x += number


CHANGED = {
    "bytearray": (bytearray, bytearray.append, bytes),
    "array": (lambda: array.array("d"), array.array.append, list),
    "BytesIO": (io.BytesIO, lambda file, n: file.write(bytes([n])), io.BytesIO.getvalue),
    "StringIO": (io.StringIO, lambda file, n: print(n, file=file), io.StringIO.getvalue),
    "partial": (
        lambda: functools.partial(dict, a=0),
        lambda call, n: call.keywords.update({f"k{n}": n}),
        operator.call,
    ),
    "Structure": (Point, bump, bytes),
    "Array": (lambda: (ctypes.c_int * 2 * 8)(), lambda a, n: a[n].__setitem__(1, n), bytes),
    "Element": (
        lambda: ElementTree.Element("log"),
        lambda log, n: ElementTree.SubElement(log, "step", n=str(n)),
        ElementTree.tostring,
    ),
}


@pytest.mark.parametrize("made_in", ["set-up", "loop"])
@pytest.mark.parametrize("kind", CHANGED)
def test_a_changed_object_comes_back_in_every_place_that_holds_it(kind, made_in):
    make, change, show = CHANGED[kind]

    def hold(held):
        held.value = make()
        held.others = {"alias": held.value}

    def step(held, number):
        if number == 0 and made_in == "loop":
            hold(held)
        change(held.value, number)
        return show(held.others["alias"])

    assert_resumes(hold, step)


def test_a_pickled_object_still_shares_what_it_holds():
    def step(held, number):
        if number == 0:
            held.call = operator.methodcaller("extend", held.rates)
        held.rates.append(number)
        held.call(copied := [])
        return copied

    assert_resumes(lambda held: setattr(held, "rates", []), step)


def test_what_the_loop_makes_of_pythons_own_types_comes_back():
    def step(held, number):
        if number == 0:
            held.table = {}
            held.made = types.SimpleNamespace(
                error=Diverged(3, "nan"),
                missing=FileNotFoundError(2, "gone", "a.txt"),
                keys=held.table.keys(),
                proxy=types.MappingProxyType(held.table),
                double=functools.lru_cache(4)(lambda x: 2 * x),
                format=struct.Struct("<i"),
                match=re.search(r"(\d+)", "epoch 12 of"),
            )
        held.table[number] = made = held.made
        errors = str(made.error), made.error.step, made.missing.filename
        views = list(made.keys), len(made.proxy)
        return errors, views, made.double(number), made.format.size, made.match[1]

    assert_resumes(lambda held: None, step)


def allocated():
    malloc = ctypes.CDLL(None).malloc
    malloc.restype = ctypes.POINTER(ctypes.c_int)
    return malloc(64)


UNSAVEABLE = {
    "sha256": (hashlib.sha256, lambda each: each.update(b"x"), lambda each: each.hexdigest()),
    "blake2b": (hashlib.blake2b, lambda each: each.update(b"x"), lambda each: each.hexdigest()),
    "xxhash": (xxhash.xxh64, lambda each: each.update(b"x"), lambda each: each.digest()),
    "zlib": (zlib.compressobj, lambda each: each.compress(b"x"), lambda each: each.copy()),
    "handle": (allocated, lambda each: each.__setitem__(3, each[3] ^ 1), lambda each: each[3]),
}


@pytest.mark.parametrize("kind", UNSAVEABLE)
def test_an_object_that_does_not_pickle_is_refused_only_once_it_changes(kind):
    make, change, look = UNSAVEABLE[kind]
    held, tracker = begin(lambda held: setattr(held, "sim", make()))
    look(held.sim)
    tracker.capture()
    change(held.sim)
    with pytest.raises(JobError, match=r"held\.sim is a .* does not pickle.*--ignore 'held.sim'"):
        tracker.capture()


@pytest.mark.parametrize("is_script", [False, True])
def test_only_a_job_is_told_of_run_keep_and_run_ignore(is_script):
    wording.use(is_script=is_script)
    held, tracker = begin(lambda held: setattr(held, "sim", hashlib.sha256()))
    held.sim.update(b"changed")
    with pytest.raises(JobError, match=r"--ignore 'held\.sim'") as refused:
        tracker.capture()
    said = str(refused.value)
    assert ("run.keep" in said) == ("run.ignore" in said) == (not is_script)
