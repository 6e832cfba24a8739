"""This package joins a run's supervisors. Host 0's is the leader, and the others follow it."""
