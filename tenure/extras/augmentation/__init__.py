"""This package augments the values of 3D volumes, in the workers or on the training device.

`recipe.py` has what a job declares, `values.py` carries that out, and `blur.py` has the blurs.
"""
