"""This package has what a run writes down and shows: its folder, journal, metrics and console."""
