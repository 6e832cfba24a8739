"""The shell actor runs one command for the supervisor, such as `squeue` or `--notify`'s."""
