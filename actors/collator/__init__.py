"""Collators: the job's `collate`, run ahead of the loop in processes of their own."""
