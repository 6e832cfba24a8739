"""Secret arguments and private sources lie only in files of mode 600, and are sent nowhere."""

import shutil

import pytest
from operating import advance

from harness import ROOT, Lab

pytestmark = pytest.mark.preloaded
TOKEN, NEWER, KEY = "made-up-token-1", "made-up-token-2", "made-up-key-3"
JOB = """
    import sys, time, faults, torch, tenure, my_keys
    print("arguments:", sys.argv)

    def train(run):
        for step in run.steps():
            faults.note("given", *sys.argv[1:])
            run.log(loss=1.0)
            time.sleep(0.02)
            if step.number == 3 and "fail" in sys.argv:
                my_keys.connect(sys.argv[2])

    job = tenure.Job(train=train, data=torch.ones(8, 1), batch_size=4, steps=10**6, workers=1)
"""
KEYS = f"""
    def connect(token):
        raise PermissionError("neither " + token + " nor " + "{KEY}")  # A private remark.
"""


def leaks(*folders, may_be_private=True):
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    files = (path for path in files if path.stat().st_mode & 0o077 or not may_be_private)
    secrets = b"made-up-", b"private remark"
    return [path for path in files if any(secret in path.read_bytes() for secret in secrets)]


def test_they_reach_no_open_file_mirror_tracker_notification_or_report(tmp_path):
    options = "--mirror", "mirror", "--track", "tensorboard", "--notify", "cat >> sent/told"
    with Lab(tmp_path / "one") as lab, Lab(tmp_path / "other") as other:
        for each in (lab, other):
            each.write(JOB)
            each.write(KEYS, "my_keys.py").chmod(0o600)
        (lab.path / "sent").mkdir()
        lab.start(
            "job.py", "--hold", *options, "--policy", "retries=0", "--", "--token", TOKEN, "fail"
        )
        status = lab.until(lambda status: status["state"] == "held")
        assert (
            status["args"] == ["--token", "***", "fail"]
            and "neither *** nor ***" in status["failure"]
        )
        said = lab.tenure("replace", "--", "--token", NEWER).stdout
        lab.tenure("replace", "--", "--token", "***", "again")  # As the dashboard would offer it.
        advance(lab)
        said += "".join(
            lab.tenure(*c).stdout for c in (["report"], ["report", "--json"], ["status"])
        )
        lab.tenure("stop")
        lab.finish()
        assert "made-up-" not in said and "private remark" not in said
        assert "PermissionError" in (lab.path / "sent" / "told").read_text()
        assert not leaks(lab.dir) and "private remark" in lab.tenure("logs").stdout
        assert not leaks(
            lab.path / "mirror", lab.path / "sent", lab.dir / "tensorboard", may_be_private=False
        )
        assert (lab.path / "given").read_text().splitlines()[-1] == f"--token {NEWER} again"

        # Another machine goes on with the replaced arguments, and its own command's secret.
        mirror, last = lab.path / "mirror", lab.client.status()["step"]
        other.tenure(
            "start",
            "job.py",
            "--mirror",
            mirror,
            "--steps",
            last + 1,
            "--",
            "--token",
            TOKEN,
            "fail",
        )
        assert (other.path / "given").read_text() == f"--token {TOKEN} again\n"
        assert "replay" in other.tenure("rewind", last - 1).stdout


@pytest.mark.slow
def test_what_an_earlier_version_recorded_in_the_open_is_made_private(tmp_path):
    stored = ROOT / "tests" / "fixtures" / "stored" / "streamed"
    with Lab(tmp_path) as lab:
        shutil.copytree(stored / "run", lab.dir)
        job = lab.write((stored / "job.py").read_text())
        job.chmod(0o600)
        (record,) = (p for p in lab.dir.glob("provenance/*.json") if p.name != "history.json")
        text = record.read_text().replace('"args": []', f'"args": ["--token", "{TOKEN}"]')
        record.write_text(text.replace("/tmp/stored/streamed/job.py", str(job)))
        lab.tenure("start", job, "--mirror", "mirror", "--", "--token", TOKEN)
        assert not leaks(lab.dir) and not leaks(lab.path / "mirror", may_be_private=False)
        assert not list(lab.path.glob("*/provenance/sources/*"))
        lab.tenure("rewind", 3)
