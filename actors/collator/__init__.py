"""The collators, which run the job's `collate` ahead of the loop in processes of their own.

A job has them only with `collate_in="workers"`. Each serves one rank.
"""
