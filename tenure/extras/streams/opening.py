"""This module opens a stream's source as xarray datasets that each have a `time` dimension.

It takes data as people have it: NetCDF files or Zarr stores, globs, folders and zip archives, with
the time axis under any of its usual names. No variable's values are read here.
"""

import glob
import os
import zipfile
from typing import Any

import xarray

from tenure.extras.streams.joined import ONE_MOMENT
from tenure.extras.streams.stream import Stream
from tenure.extras.streams.times import unrounded
from tenure.job.errors import JobError

_NETCDF = (".nc", ".nc4", ".netcdf", ".cdf")
_ZARR_MARKS = (".zgroup", ".zmetadata", "zarr.json")
_TIME_NAMES = ("valid_time", "Time")


def open_files(name: str, stream: Stream) -> dict[str, xarray.Dataset]:
    """Opens each of the stream's files, and returns them by their names in error messages.

    Several files may divide a stream by time, by variable or by both.
    """
    source = stream.source
    if callable(source):
        data = source()
        if not isinstance(data, xarray.Dataset):
            raise JobError(f"the stream {name!r} is a {type(data).__name__}, not an xarray.Dataset")
        return {"its source": _with_time(f"the stream {name!r}", data)}
    named = [source] if isinstance(source, str | os.PathLike) else source
    paths = [path for each in named for path in _expand(name, os.path.expanduser(each))]
    return {path: _with_time(f"the stream {name!r} ({path})", _open(name, path)) for path in paths}


def _expand(name: str, path: str) -> list[str]:
    """Returns the files that a folder or a glob stands for. Any other path stands for itself."""
    if os.path.isdir(path) and not _is_zarr(path):
        names = (n for n in os.listdir(path) if n.lower().endswith(_NETCDF) and n[0] != ".")
        found = [os.path.join(path, n) for n in names]
        missing = "is no Zarr store, and has no NetCDF files"
    elif glob.has_magic(path) and not os.path.exists(path) and "://" not in path:
        found = glob.glob(path, recursive=True)
        missing = "matches no file"
    else:
        return [path]
    if not found:
        raise JobError(f"cannot open the stream {name!r}: {path} {missing}")
    return sorted(found)


def _is_zarr(path: str) -> bool:
    marked = any(os.path.exists(os.path.join(path, mark)) for mark in _ZARR_MARKS)
    return marked or path.rstrip("/").endswith(".zarr")


def _open(name: str, path: str) -> xarray.Dataset:
    try:
        if path.lower().endswith(".zip"):
            return _open_zipped(path)
        return xarray.open_dataset(path, engine="zarr" if _is_zarr(path) else None, cache=False)
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise JobError(f"cannot open the stream {name!r} from {path}: {error}") from None


def _open_zipped(path: str) -> xarray.Dataset:
    """Opens the Zarr store in a zip archive.

    Zarr itself puts the store at the top of the archive, while zipping its folder puts it one level
    down. So the store is taken to be the shallowest folder that has Zarr's metadata.
    """
    from zarr.storage import ZipStore

    with zipfile.ZipFile(path) as archive:
        marks = [os.path.split(entry) for entry in archive.namelist()]
    roots = [folder for folder, file in marks if file in _ZARR_MARKS]
    if not roots:
        raise ValueError("it holds no Zarr store; if it holds NetCDF files, unzip it")
    store: Any = ZipStore(path, mode="r")
    group = min(roots, key=len) or None
    return xarray.open_dataset(store, engine="zarr", group=group, cache=False, consolidated=False)


def _with_time(what: str, data: xarray.Dataset) -> xarray.Dataset:
    """Returns the dataset with its time axis named `time`, and its dates rid of rounding errors.

    `what` names the dataset in error messages.
    """
    dims = ["time"] if "time" in data.dims else [dim for dim in _TIME_NAMES if dim in data.dims]
    moments = [n for n in (*_TIME_NAMES, "time") if n in data.variables and not data[n].dims]
    if moments and not dims:
        # The file holds one moment. Giving its variables that dimension would read them all now.
        moment: Any = data.variables[moments[0]]
        times = unrounded(moment.set_dims("time"))
        return data.drop_vars(moments).assign_coords(time=times).assign_attrs({ONE_MOMENT: True})
    if len(dims) != 1:
        dated = [dim for dim in data.dims if data[dim].dtype.kind in "MO"]
        likeliest = (dims or dated or ["date"])[0]
        raise JobError(
            f"{what} needs a `time` dimension, or else one of `valid_time` and `Time`, but has "
            f"{list(data.dims)}; give Stream a function that opens it and renames the right one, "
            f'as in .rename({likeliest}="time")'
        )
    (dim,) = dims
    # WRF's output has its dates in `XTIME`, and no coordinate of the dimension's own name.
    along = (key for key, v in data.variables.items() if v.dims == (dim,) and v.dtype.kind in "MO")
    dates = [dim] if dim in data.coords else list(along)
    if len(dates) != 1:
        raise JobError(
            f"{what} needs one coordinate for its time dimension {dim!r}, but has "
            f"{dates or 'none'}; give Stream a function that opens it and calls assign_coords"
        )
    times = unrounded(data.variables[dates[0]])
    data = data.drop_vars([dim, "time"], errors="ignore")
    return (data if dim == "time" else data.rename_dims({dim: "time"})).assign_coords(time=times)
