"""The checkpoint I/O process, which reads and writes checkpoint files."""
