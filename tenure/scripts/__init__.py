"""`tenure run`: supervising a script whose loop belongs to a framework."""
