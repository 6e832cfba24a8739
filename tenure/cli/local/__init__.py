"""A job in the command's own process: under `--inline`, and to look at a past step."""
