"""This package has `tenure.Streams`: several named xarray datasets, sampled by time.

A job declares where each stream's data is (`stream.py`) and what its objectives need of the streams
(`needs.py`). Streams that share an objective form a pairing group, and are drawn at the same times.
Declaring (`declaration.py`) opens nothing and does not import xarray. Each worker opens the streams
for itself, as one dataset (`dataset.py`).

These streams are indexed data. They have nothing to do with a job that streams an iterable.
"""
