"""This package runs a job in the command's own process, with no supervisor and no actors.

`run` has the `LocalRun` that its three commands share: `inline` for `tenure start --inline`,
`replay` for `tenure replay`, and `samples` for `tenure samples`.
"""
