"""This package is the dashboard of `tenure top`. It draws a run's status and sends it requests.

`app.py` has the main screen, and `once.py` prints the same panels without one. The panels' text
comes from plain functions of the status, in `panels.py`, `summary.py`, `hosts.py` and `slots.py`.
`chart.py` draws the curves that `choice.py` chooses.
"""
