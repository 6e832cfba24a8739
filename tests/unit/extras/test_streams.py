"""How `tenure.Streams` opens, pairs and samples xarray data, and what it refuses."""

import datetime
import itertools
import shutil

import numpy as np
import pytest
import xarray
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import default_collate

import tenure
from tenure import Needs, Stream, Streams
from tenure.data.datasets import Datasets
from tenure.data.trees import map_leaves
from tenure.extras.streams import dataset
from tenure.extras.streams.needs import merge, pairing_groups
from tenure.extras.streams.opening import open_files

ONE = Needs(["t"])


def series(count=12, freq="D", start="2000-01-01", calendar="standard", x=(0.0, 1.0), units="K"):
    cftime = calendar != "standard"
    times = xarray.date_range(start, periods=count, freq=freq, calendar=calendar, use_cftime=cftime)
    values = np.arange(count, dtype="float32")[:, None] * np.ones(len(x or "ab"), "float32")
    coordinates = {"time": times} | ({"x": list(x)} if x else {})
    return xarray.Dataset({"t": (("time", "x"), values, {"units": units})}, coordinates)


def declare(*objectives, domain=None, **data):
    streams = {name: Stream(lambda d=d: d, domain=domain) for name, d in data.items()}
    return Streams(streams, objectives or [{name: ONE} for name in data])


def epochs(streams, count=2, seed=0):
    """The start index that each stream has in each sample, by epoch."""
    datasets = Datasets(tenure.Job(train=print, data=streams, batch_size=1, epochs=9, seed=seed))
    length, fetch = datasets.lengths.epoch, datasets.sources[""].fetcher()
    entries = enumerate(datasets.sources[""].look_up(0, count * length))
    samples = [fetch(sample_id, *entry) for sample_id, entry in entries]
    starts = {name: [int(s[name]["t"][0, 0]) for s in samples] for name in streams.streams}
    return {name: np.reshape(values, (count, length)).tolist() for name, values in starts.items()}


schedules = st.dictionaries(st.integers(1, 6), st.integers(1, 5)).flatmap(
    lambda later: st.integers(1, 5).map(lambda first: {0: first, **later})
)


@given(st.lists(st.tuples(st.lists(st.sampled_from("uvwt"), min_size=1), schedules), min_size=1))
def test_merged_needs_are_the_ordered_union_and_the_largest_window(asked):
    merged = merge([Needs(*each) for each in asked])
    named = [name for names, _ in asked for name in names]
    assert list(merged.variables) == sorted(set(named), key=named.index)
    windows = [max(w[max(e for e in w if e <= epoch)] for _, w in asked) for epoch in range(8)]
    assert [merged.window_at(epoch) for epoch in range(8)] == windows
    assert merged.longest == max(windows)


@given(st.lists(st.sets(st.sampled_from("abcdefg"), min_size=1, max_size=3), max_size=6))
def test_groups_are_the_connected_components_in_any_order(objectives):
    linked = {pair for each in objectives for pair in itertools.product(each, each)}
    for _ in range(3):
        linked |= {(a, d) for a, b in linked for c, d in linked if b == c}
    groups = pairing_groups(objectives)
    assert {pair for group in groups for pair in itertools.product(group, group)} == linked
    assert sum(map(len, groups)) == len(set().union(*objectives))
    assert groups == pairing_groups(objectives[::-1])


def test_chained_objectives_share_an_index_and_longer_groups_are_reshuffled():
    data = {"a": series(20), "b": series(22), "c": series(25), "d": series(60)}
    drawn = epochs(declare({"a": ONE, "b": ONE}, {"b": ONE, "c": ONE}, {"d": ONE}, **data))
    assert drawn["a"] == drawn["b"] == drawn["c"]
    assert [sorted(epoch) for epoch in drawn["a"]] == [list(range(20))] * 2
    assert [len(set(epoch)) for epoch in drawn["d"]] == [20, 20]
    assert set(drawn["d"][0]) != set(drawn["d"][1])


def assert_not_in_lockstep():
    streams = declare(a=series(30), b=series(30))
    orders = [
        tuple(o) for seed in (0, 1) for each in epochs(streams, 3, seed).values() for o in each
    ]
    assert len(set(orders)) == 12
    assert sum(np.equal(orders[0], orders[3])) < 6


def test_independent_groups_of_equal_length_are_not_in_lockstep():
    assert_not_in_lockstep()


def test_that_check_fails_when_the_groups_seeds_are_equal(monkeypatch):
    monkeypatch.setattr(dataset, "group_key", lambda seed, group, epoch: seed + 100 * epoch)
    with pytest.raises(AssertionError):
        assert_not_in_lockstep()


@pytest.mark.parametrize(
    ("options", "step"),
    [
        ({"freq": "6h"}, datetime.timedelta(hours=6)),
        ({"freq": "30D", "count": 30}, datetime.timedelta(days=30)),
        ({"freq": "MS"}, np.timedelta64(1, "M")),
        ({"freq": "ME", "calendar": "noleap"}, np.timedelta64(1, "M")),
        ({"freq": "MS", "calendar": "360_day"}, np.timedelta64(1, "M")),
        ({"freq": "YS", "calendar": "360_day"}, np.timedelta64(12, "M")),
    ],
)
def test_calendars_and_monthly_data_work_from_files_and_stores(tmp_path, options, step):
    data = series(**options)
    data.to_netcdf(tmp_path / "a.nc")
    data.transpose("x", "time").to_zarr(tmp_path / "b.zarr", zarr_format=2)
    streams = {"a": Stream(tmp_path / "a.nc"), "b": Stream(str(tmp_path / "b.zarr"), domain="a")}
    opened = Streams(streams, [{"a": Needs(["t"], 3), "b": ONE}])()
    assert len(opened) == data.sizes["time"] - 2
    assert opened[4]["a"]["t"].tolist() == [[4, 4], [5, 5], [6, 6]]
    assert opened[4]["b"]["t"].tolist() == [[4, 4]]
    assert (opened[4].times["a"] == data.time.values[4:7]).all()
    assert list(opened.domains) == ["a"]
    assert str(opened.domains["a"].timestep) == str(step)


def opened(source, *variables, window=3):
    return Streams({"a": Stream(source)}, [{"a": Needs(variables or ["t"], window)}])()


@pytest.mark.parametrize("form", ["home", "glob", "folder", "list"])
def test_files_are_joined_by_their_times_and_variables(tmp_path, monkeypatch, form):
    monkeypatch.setenv("HOME", str(tmp_path))
    whole = series(12).assign(u=lambda data: -data.t)
    whole[["t"]].isel(time=slice(5, None)).to_netcdf(tmp_path / "t-10.nc")
    whole[["t"]].isel(time=slice(5)).to_netcdf(tmp_path / "t-9.nc")
    whole[["u"]].to_netcdf(tmp_path / "u.nc")
    (tmp_path / "._u.nc").write_text("what a Mac leaves beside a file")
    files = [tmp_path / name for name in ("u.nc", "t-10.nc", "t-9.nc")]
    sources = {"home": "~/*.nc", "glob": f"{tmp_path}/[tu]*.nc", "folder": tmp_path, "list": files}
    data = opened(sources[form], "t", "u")
    assert len(data) == 10
    for start in range(10):
        sample = data[start]["a"]
        assert (
            sample["t"][:, 0].tolist()
            == (-sample["u"][:, 0]).tolist()
            == [*range(start, start + 3)]
        )


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (series(start="2000-01-12"), "are repeated: index 12"),
        (
            series(start="2000-01-13", x=(0.0, 2.0)),
            "cannot join .*a.nc and .*b.nc: their coordinates 'x'",
        ),
        (series(start="2000-01-13", units="degC"), "units of 't' differ"),
    ],
)
def test_files_that_do_not_join_are_refused(tmp_path, second, words):
    series().to_netcdf(tmp_path / "a.nc")
    second.to_netcdf(tmp_path / "b.nc")
    with pytest.raises(tenure.JobError, match=words):
        opened(tmp_path)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("inside", [".", "a.zarr"])
def test_a_zipped_store_opens(tmp_path, zarr_format, inside):
    series().to_zarr(tmp_path / "a.zarr", zarr_format=zarr_format, consolidated=False)
    root = tmp_path / "a.zarr" if inside == "." else tmp_path
    archive = shutil.make_archive(tmp_path / "zipped" / "a.zarr", "zip", root, inside)
    assert opened(archive)[4]["a"]["t"][:, 0].tolist() == [4, 5, 6]


@pytest.mark.parametrize(
    ("days", "since", "calendar"),
    [
        (738841.25 + np.arange(48) / 24, "0001-01-01", "standard"),
        (np.float32(np.arange(48) / 24), "2020-01-01", "standard"),
        (np.float32(45000 + np.arange(48) / 24), "1900-01-01", "noleap"),
        (np.round(np.arange(48) / 24, 6), "2020-01-01", "360_day"),
    ],
)
def test_times_stored_as_float_days_have_their_timestep(tmp_path, days, since, calendar):
    time = "time", days, {"units": f"days since {since}", "calendar": calendar}
    xarray.Dataset({"t": ("time", np.arange(48.0))}, {"time": time}).to_netcdf(tmp_path / "a.nc")
    assert opened(tmp_path / "a.nc").domains["a"].timestep == datetime.timedelta(hours=1)


def test_a_real_gap_in_float_days_is_still_refused():
    time = "time", np.float32([0, 1, 2, 3.02]) / 24, {"units": "days since 2020-01-01"}
    data = xarray.decode_cf(xarray.Dataset({"t": ("time", np.arange(4.0))}, {"time": time}))
    with pytest.raises(tenure.JobError, match="no one timestep"):
        opened(lambda: data)


@pytest.mark.parametrize(
    "data",
    [
        series().rename(time="valid_time").assign_coords(time=np.datetime64("1999-12-31")),
        series().rename(time="Time"),
        series().rename_dims(time="Time").drop_indexes("time").rename_vars(time="XTIME"),
    ],
)
def test_other_names_for_time_are_understood(data):
    sample = opened(lambda: data)[2]
    assert sample["a"]["t"][:, 0].tolist() == [2, 3, 4]
    assert (sample.times["a"] == series().time.values[2:5]).all()


def test_a_batch_moves_to_a_device_with_its_epoch_and_times():
    opened = declare({"a": Needs(["t"], 2)}, a=series())()
    batch = tenure.StreamBatch.stack(
        [opened.draw(index, 3, None) for index in (0, 5)], default_collate
    )
    moved = map_leaves(batch, lambda leaf: leaf.to("meta"))
    assert (moved["a"]["t"].device.type, moved["a"]["t"].shape) == ("meta", (2, 2, 2))
    assert moved.epoch == 3
    assert moved.times["a"][1].astype("M8[D]").astype(str).tolist() == ["2000-01-06", "2000-01-07"]


def test_a_domain_unites_what_its_streams_hold():
    other = series(x=None).rename(t="u")
    objectives = {"a": Needs(["u"])}, {"b": ONE}
    domain = declare(*objectives, domain="grid", a=other, b=series())().domains["grid"]
    assert domain.coordinates["x"].tolist() == [0, 1]
    assert {name: (v.shape, v.attrs) for name, v in domain.variables.items()} == {
        name: ((2,), {"units": "K"}) for name in "ut"
    }


PAIR = {"a": ONE, "b": ONE}
REFUSALS = {
    "timesteps differ: 1 day, 0:00:00 and 6:00:00": lambda: declare(
        PAIR, a=series(), b=series(freq="6h")
    ),
    "differ at index 0: 2000-01-01 00:00:00 and 2000-01-02": lambda: declare(
        PAIR, a=series(), b=series(start="2000-01-02")
    ),
    "differ at index 2: 2000-02-29 00:00:00 and 2000-03-01": lambda: declare(
        PAIR, a=series(start="2000-02-27"), b=series(start="2000-02-27", calendar="noleap")
    ),
    "no objective uses the stream 'b'": lambda: declare({"a": ONE}, a=series(), b=series()),
    "unknown stream 'b'": lambda: declare(PAIR, a=series()),
    "has no variable 'u'": lambda: declare({"a": Needs(["u"])}, a=series()),
    "has no variables": lambda: Needs([]),
    "a window must be a whole number of at least 1": lambda: Needs(["t"], {0: 1, 3: 0}),
    "must begin at epoch 0": lambda: Needs(["t"], {3: 2}),
    "a window of 13 is longer": lambda: declare({"a": Needs(["t"], {0: 1, 9: 13})}, a=series()),
    "are unsorted: index 2": lambda: declare(a=series().isel(time=[0, 2, 1])),
    "are repeated: index 2": lambda: declare(a=series().isel(time=[0, 1, 1])),
    "no one timestep.*index 3": lambda: declare(
        {"a": Needs(["t"], 2)}, a=series().drop_isel(time=3)
    ),
    "'b' and 'c' share the domain 'g', but their coordinates 'x' differ": lambda: declare(
        domain="g", a=series(x=None), b=series(), c=series(x=(0.0, 2.0))
    ),
    "domain 'g', but their timesteps": lambda: declare(domain="g", a=series(), b=series(freq="MS")),
    "sizes of 'x' differ": lambda: declare(domain="g", a=series(x=None), b=series(x=(1, 2, 3))),
    "units of 't' differ": lambda: declare(domain="g", a=series(), b=series(units="degC")),
    "needs a `time` dimension": lambda: declare(a=series().rename(time="date")),
    r"has \['valid_time', 'Time'\]; .*rename": lambda: declare(
        a=series().rename(time="valid_time", x="Time")
    ),
    "matches no file": lambda: Streams({"a": Stream("/no/*.nc")}, [{"a": ONE}]),
    "cannot open the stream 'a'": lambda: Streams({"a": Stream("/no/file.nc")}, [{"a": ONE}]),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_what_cannot_be_drawn_is_refused_with_the_cause(words):
    with pytest.raises(tenure.JobError, match=words):
        REFUSALS[words]()()


@pytest.mark.parametrize("name", ["time", "valid_time"])
def test_files_that_each_hold_one_moment_are_joined_and_read_only_when_needed(tmp_path, name):
    for at in range(4):
        moment = series().isel(time=at).rename(time=name)
        issued = {"time": np.datetime64("1999-12-31")} if name == "valid_time" else {}
        moment.assign_coords(issued).to_netcdf(tmp_path / f"{3 - at}.nc")
    opened = Streams({"a": Stream(tmp_path / "*.nc")}, [{"a": Needs(["t"], 2)}])()
    assert opened.draw(1, 0, None)["a"]["t"].tolist() == [[1, 1], [2, 2]]
    parts = open_files("a", Stream(tmp_path / "*.nc")).values()
    assert not any(part.variables["t"]._in_memory for part in parts)
