"""This package imports and records the job's code, in templates that other actors fork from."""
