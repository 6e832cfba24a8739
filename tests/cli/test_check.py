"""`tenure check` on a good job and on flawed ones."""

from harness import JOBS, Lab


def check(path, flaw, expect):
    with Lab(path) as lab:
        return lab.tenure("check", JOBS / "checked.py", "--", flaw, expect=expect).stdout


def test_a_good_job_passes(tmp_path):
    said = check(tmp_path, "none", 0)
    assert "bit for bit, after 2 kills" in said and "warning" not in said


def test_a_sample_from_a_private_generator_is_named(tmp_path):
    said = check(tmp_path, "generator", 1)
    assert "differs between the runs" in said and "private generator" in said


def test_state_that_is_not_kept_is_named_and_warned_of(tmp_path):
    said = check(tmp_path, "unkept", 1)
    assert "model differs after step 3, since this is not kept: optimizer (Adam)" in said
    assert "warning: an optimizer (Adam) steps but is not kept" in said
