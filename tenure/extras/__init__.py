"""This package has the optional kinds of data: 3D augmentation, and paired xarray streams.

The rest of Tenure does not import them. They plug in through the classes in `tenure.job.plugins`.
"""
