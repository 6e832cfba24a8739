"""The other hosts: finding them, reaching their nodes, and copying snapshots to them."""
