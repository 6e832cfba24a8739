"""One host's processes, slots and snapshots. It carries out orders, and decides nothing."""
