"""This package connects the hosts of a run.

Host 0 serves a *store* (`server`), which has an inbox for each host and the keys through which
torch's process groups find their members (`store`). On every host a store relay (`store_relay`)
passes messages to and from the inboxes. A snapshot sender (`snapshot_sender`) copies snapshots,
which are too large for the store. All connections to the store are TLS (`wire`).
"""
