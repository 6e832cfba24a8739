"""This package is the training loop: what runs inside one rank's process, around the job's `train`.

`run`, `step` and `evaluation` have the public classes that `train` uses. They drive `loop`, which
is given the two `interfaces` and the rank's `context`. `passes`, `averaging`, `lockstep` and
`group` make the gradients right over microbatches and ranks. `work` and `batches` turn the samples
in the slots into batches on the device.
"""
