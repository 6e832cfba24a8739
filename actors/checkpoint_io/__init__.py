"""The archivist, which reads and writes checkpoint files."""
