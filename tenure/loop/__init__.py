"""What `train` sees: the run, its steps, its evaluations and its process group."""
