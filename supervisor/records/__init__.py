"""What a run writes down and shows: its folder, journal, metrics and console."""
