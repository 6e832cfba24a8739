"""One run on several hosts. Host 0 leads: its supervisor decides, and the others follow."""
