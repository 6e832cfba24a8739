"""What a test job saw, for its test to examine."""

import json

import faults


def record(run, kind, /, **values):
    faults.note(f"{kind}.jsonl", json.dumps({"rank": run.rank, **values}))
