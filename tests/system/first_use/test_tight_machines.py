"""A run needs neither a large /dev/shm nor many descriptors."""

import resource
import subprocess

import pytest

from harness import Lab

JOB = """
    import os, signal, torch, tenure

    class Images:
        def __getitem__(self, index):
            return torch.full((3, 224, 224), float(index))

    def train(run):
        run.keep(weights=torch.ones(20_000_000))
        doomed = not run.state and run.rank == 0
        run.state["begun"] = True
        for step in run.steps():
            for batch in step.microbatches():
                run.log(index=batch[:, 0, 0, 0].mean())
            if doomed and step.number == 3:
                os.kill(os.getpid(), signal.SIGKILL)

    job = tenure.Job(train=train, data=Images, batch_size=128, steps=6)
"""
SMALL_SHM = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
SMALL_SHM += ['mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"]


def assert_recovered(lab):
    assert len(lab.events("recovered")) == 1
    assert [row["index"] for row in lab.metrics()] == [128 * step + 63.5 for step in range(6)]


@pytest.mark.slow
def test_batches_and_state_larger_than_a_64_mb_dev_shm(tmp_path):
    if subprocess.run([*SMALL_SHM, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a mount namespace")
    with Lab(tmp_path) as lab:
        subprocess.run([*SMALL_SHM, *lab.argv("start", lab.write(JOB))], env=lab.env, check=True)
        assert_recovered(lab)


@pytest.mark.slow
def test_32_workers_and_2_ranks_within_256_descriptors(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    with Lab(tmp_path) as lab:
        lab.tenure("start", lab.write(JOB), "--workers", 32, "--ranks", 2, preexec_fn=limit)
        assert_recovered(lab)
