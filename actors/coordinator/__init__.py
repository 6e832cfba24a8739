"""The rank coordinator: commits and phase changes, once all ranks agree."""
