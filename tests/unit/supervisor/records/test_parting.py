"""The quick search for where two curves part agrees with reading every row."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from tenure.supervisor.records import parting
from tenure.supervisor.records.metrics import PHASES, copy_until, end_of, rows_between
from tenure.supervisor.records.parting import Parting, find_parting

NAMES = "loss", "val/loss", ', "loss": 1', "é"
LOGGED = st.dictionaries(st.sampled_from(NAMES), st.sampled_from([1, 1.0, 0.1, 1e-9, None]))
ROWS = st.dictionaries(st.tuples(st.integers(0, 12), st.integers(0, 3)), LOGGED, max_size=12)


def write(path, rows, torn=""):
    lines = (json.dumps({"step": s, "phase": PHASES[p], **rows[s, p]}) for s, p in sorted(rows))
    path.write_text("".join(f"{line}\n" for line in lines) + torn)
    return path


def plainly(left, right, name):
    equal_until = None
    for place in sorted(left.keys() & right.keys()):
        if name in left[place] and name in right[place]:
            if left[place][name] != right[place][name]:
                return Parting(place[0], (left[place][name], right[place][name]), equal_until)
            equal_until = place[0]
    return Parting(equal_until=equal_until)


def test_the_parting_and_a_forks_rows_are_those_of_a_plain_reading(tmp_path, monkeypatch):
    monkeypatch.setattr(parting, "_BLOCK_BYTES", 64)

    @settings(max_examples=60)
    @given(ROWS, ROWS, st.sampled_from(NAMES), st.integers(0, 13))
    def check(rows, changes, name, step):
        left = write(tmp_path / "left", rows, '{"step": 13, "phase": "train", "loss": 0.')
        right = write(
            tmp_path / "right", rows | changes, '{"step": 13, "phase": "train", "loss": 1'
        )
        assert find_parting(left, right, name) == plainly(rows, rows | changes, name)
        copy_until(left, right, step)
        kept = {place: logged for place, logged in rows.items() if place <= end_of(step)}
        assert dict(rows_between(right, 0, 99)) == kept

    check()
