"""How a job's datasets are built, ordered, seeded and read, inside a worker.

Begin with `datasets`, which builds them and wraps each in a `Source`. There is one class of source
for each kind of data: `indexed`, `batched` (under a batch sampler) and `streamed`.

The promise of this package is that a sample depends on the run's seeds and its sample ID alone,
and not on which worker loads it, or when. `seeds`, `sample_seeds`, `generators`, `entropy` and
`seeded` see to that. `packing` and `slots` bring a sample to the consumers through shared memory.
"""
