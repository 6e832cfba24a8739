"""A run that nobody watches is mirrored, ends before its time is up, and reports what happens."""

import json
import shutil
import time

import pytest
from seaweed import Seaweed
from spiky_runs import SPIKY, kept, open_gate, reach_gate, reference, state

from harness import Lab, read_lines, same_bits, wait_for

pytestmark = pytest.mark.preloaded


@pytest.mark.slow
@pytest.mark.cold
def test_a_mirror_outlasts_an_outage_and_an_empty_disk_continues_from_it(tmp_path):
    def mirrored():
        return sorted(int(name[-12:-3]) for name in server.fs.glob("bucket/run/checkpoints/*.pt"))

    start = SPIKY, "--mirror", "s3://bucket/run", "--policy", "keep_last=2", "--", "--gates", 7, 18
    with Seaweed(tmp_path / "s3") as server, Lab(tmp_path) as lab:
        server.start()
        lab.start(*start)
        reach_gate(lab, 7)
        wait_for(lambda: server.fs.exists("bucket/run/mirror.json") and mirrored() == [5])
        server.kill()
        open_gate(lab, 7)
        reach_gate(lab, 18)
        wait_for(lambda: "the mirror has failed" in lab.output)
        server.start()
        wait_for(lambda: lab.events("caught_up"))
        assert mirrored() == kept(lab) == [10, 15]
        identity = lab.client.status()["id"]
        lab.process.kill()
        lab.finish(-9)
        shutil.rmtree(lab.dir)
        open_gate(lab, 18)
        assert "continuing from step 15" in lab.tenure("start", *start).stdout
        expected, metrics = reference()
        assert same_bits(state(lab), expected) and lab.metrics() == metrics
        assert mirrored() == [20, 24] and lab.client.status()["id"] == identity

        server.kill()
        shutil.rmtree(lab.dir)
        lab.env["TENURE_LIMITS"] = '{"parting_s": 3}'
        assert "no telling where the run stands" in lab.tenure("start", *start, expect=2).stdout


@pytest.mark.slow
@pytest.mark.sharded
def test_a_mirror_follows_a_rewind_passes_over_a_torn_copy_and_keeps_other_runs(tmp_path):
    mirror = tmp_path / "mirror"
    start = SPIKY, "--ranks", 2, "--mirror", mirror, "--", "--kind", "sharded"
    with Lab(tmp_path) as lab, Lab(tmp_path / "other") as other:
        lab.tenure("start", *start)
        lab.tenure("rewind", 9, "--skip", "10-11")
        lab.tenure("start", *start[:5], "--steps", 18, *start[5:])
        names = [
            sorted(path.name[-2:] for path in (mirror / each).iterdir())
            for each in ("checkpoints", "rewound-1/checkpoints")
        ]
        assert names == [["10", "15", "18"], ["15", "20", "24"]]
        next((mirror / "checkpoints" / "step-000000018").glob("*.distcp")).write_bytes(b"torn")
        shutil.rmtree(lab.dir)
        assert "continuing from step 15" in lab.tenure("start", *start).stdout
        assert same_bits(state(lab), reference("--ranks 2", "--kind sharded --pass-over 10 11")[0])

        other.tenure("start", SPIKY, "--steps", 1)
        assert (
            "holds another run" in other.tenure("start", SPIKY, "--mirror", mirror, expect=2).stdout
        )
        other.tenure("start", SPIKY, "--mirror", mirror, "--fresh")
        aside = {path.parent.name[-2:] for path in mirror.glob("earlier-*/*/step-*/.metadata")}
        assert aside - {"18"} == {"15", "20", "24"}  # The torn one did not count as a last one.
        assert sorted(path.suffix for path in (mirror / "checkpoints").iterdir()) == [".pt"] * 3


def test_a_mirror_is_never_laid_over_a_run_folder_or_other_checkpoints(tmp_path):
    with Lab(tmp_path) as lab:
        theirs = lab.write("weights", "backup/checkpoints/step-000000001.pt")
        for place in (lab.dir, "backup"):
            assert (
                "name a new place" in lab.tenure("start", SPIKY, "--mirror", place, expect=2).stdout
            )
        assert "empty value" in lab.tenure("start", SPIKY, "--mirror", "", expect=2).stdout
        assert theirs.read_text() == "weights"


@pytest.mark.parametrize("how", ["flag", pytest.param("slurm", marks=pytest.mark.slow)])
def test_a_run_is_saved_and_gone_before_its_time_is_up_and_can_be_profiled(tmp_path, how):
    with Lab(tmp_path) as lab:
        lab.tenure("list")  # The fork server may have to start, which is not to count.
        end, options = time.time() + 20, []
        if how == "slurm":
            lab.env |= {"SLURM_JOB_ID": "4242", "SLURM_JOB_END_TIME": str(int(end))}
        else:
            options = ["--time-limit", "20s"]
        lab.start(SPIKY, *options, "--", "--steps", 10**6, "--pace", 0.05)
        lab.until(lambda status: status["step"])
        said = lab.tenure("profile", "--steps", 2).stdout
        (trace,) = lab.dir.glob("profiles/steps-*.json")
        assert "Self CPU" in said and str(trace) in said
        names = [event.get("name") for event in json.loads(trace.read_text())["traceEvents"]]
        assert names.count("Optimizer.step#AdamW.step") == 2
        lab.finish()
        (stopped,) = lab.events("stopped")
        assert lab.events("out_of_time") and stopped["time"] < end and stopped["step"] in kept(lab)


def test_a_command_gets_each_notable_event_as_json_and_its_failure_is_only_a_warning(tmp_path):
    policy = "--policy", "loss_limit=100", "--policy", "on_bad_loss=skip", "--policy", "retries=1"
    with Lab(tmp_path, "a run; $(touch injected)") as lab:
        notify = "--notify", "cat >> told.jsonl; echo no signal; exit 3"
        lab.start(SPIKY, "--hold", *notify, *policy, "--", "--spikes", 6, 7)
        lab.until(lambda status: status["state"] == "held")
        lab.tenure("replace", "--")
        assert lab.finish().count("the --notify command exited with status 3: no signal") == 1
        lab.tenure("start", lab.write("1 / 0"), *notify, expect=2)
        told = read_lines(lab.path / "told.jsonl")
        assert [event["event"] for event in told] == ["skipped", "held", "completed", "failed"]
        assert len(told[0]["samples"]) == 4 and told[0]["dir"] == str(lab.dir)
        assert "loss_limit" in told[1]["cause"] and "ZeroDivisionError" in told[3]["cause"]
        assert not (lab.path / "injected").exists()
