"""Optional kinds of data that plug into the data path: 3D augmentation and paired xarray data."""
