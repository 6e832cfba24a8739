"""Reports from other versions, or damaged ones, do no harm."""

import json
import socket

import pytest

from tenure.supervisor.client import Request
from tenure.supervisor.reports import Incarnation, read_report


def test_every_field_is_optional_and_unknown_ones_are_kept():
    assert Incarnation.from_json({}).steps is None
    kept = Incarnation.from_json({"joules": 3, "gpus": [{"fan": 1}]}).to_json()
    assert (kept["joules"], kept["gpus"][0]["fan"]) == (3, 1)


def test_an_unreadable_report_is_dropped_with_a_warning(tmp_path):
    path, warnings = tmp_path / "reports.jsonl", []
    path.write_text('{"steps": "many"}\n[1]\n{"steps_replayed": 2}\n{"ste')
    report = read_report(path, warnings.append)
    assert (len(report.incarnations), report.totals.steps_replayed, len(warnings)) == (1, 2, 3)


def test_progress_keeps_a_request_open_and_an_unreadable_report_does_not_fail_it():
    near, far = socket.socketpair()
    with far:
        request = Request(near, {"request": "pause"})
        far.sendall(b'{"progress": "soon"}\n')
        with pytest.raises(TimeoutError):
            request.wait(0)
        assert (request.poll(), request.progress) == (None, ["soon"])
        far.sendall(json.dumps({"result": {"step": 1}, "report": {"totals": 7}}).encode() + b"\n")
        with pytest.warns(UserWarning, match="unreadable report"):
            assert request.wait() == {"step": 1}
