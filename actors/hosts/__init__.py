"""What joins the hosts of a run: an envoy to the store, and a courier for snapshots."""
