"""The ledger: slots, leases and the frontier."""
