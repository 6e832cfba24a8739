"""What a job declares, and the plain values that every process derives from that."""
