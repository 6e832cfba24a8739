"""This package implements `tenure run`, which supervises a script whose loop is a framework's.

The script runs in two roles. The probe runs it up to its training call, to find its data
(`probing`). Each consumer runs all of it (`supervision`). An adapter for each framework
(`huggingface`, `lightning`) patches that framework's loop to serve whichever role the process has.
"""
