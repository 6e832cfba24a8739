"""What joins the hosts of a run: the store, each host's relay to it, and the snapshot sender."""
