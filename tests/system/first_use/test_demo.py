"""`tenure demo` works from a wheel, away from the checkout, and its kill changes no weight."""

import shutil
import subprocess
import sys

import pytest

from harness import ROOT, Lab, same_bits

PACKAGES = ("actors", "supervisor", "tui", "examples")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("wheel")
    source, site = scratch / "source", scratch / "site"  # A copy, since a build leaves files.
    for name in ("tenure", *PACKAGES):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", *offline]
    subprocess.run([*pip, "--target", site, source], check=True)  # It builds a wheel first.
    shutil.rmtree(source)
    return site


@pytest.fixture(scope="module")
def killed(installed, tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("killed")) as lab:
        lab.env["PYTHONPATH"] = str(installed)
        command = [installed / "bin" / "tenure", "demo", "--steps", "12", "--run-dir", lab.dir]
        result = subprocess.run(command, cwd=lab.path, env=lab.env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        yield lab


def test_the_wheel_holds_every_module_and_only_under_tenure(installed):
    assert {p.name for p in installed.iterdir() if p.suffix != ".dist-info"} == {"bin", "tenure"}
    for package in PACKAGES:
        for file in (*(ROOT / package).rglob("*.py"), *(ROOT / package).rglob("*.tcss")):
            assert (installed / "tenure" / file.relative_to(ROOT)).is_file()
    for file in (ROOT / "tenure").rglob("*.py"):
        assert (installed / file.relative_to(ROOT)).is_file()


def test_the_installed_demo_survives_its_kill_and_learns(installed, killed):
    assert killed.events("started")[0]["job"].startswith(str(installed))
    [failure] = killed.events("failure")
    assert (failure["cause"], failure["step"]) == ("killed by SIGKILL", 7)
    losses = [line["loss"] for line in killed.metrics() if "loss" in line]
    assert len(losses) == 12
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.preloaded
@pytest.mark.slow
def test_the_demo_starts_afresh_and_the_kill_changes_no_weight(killed, tmp_path):
    with Lab(tmp_path) as lab:
        shutil.copytree(killed.dir, lab.dir)
        assert "earlier run" in lab.tenure("demo", "--steps", 12, "--no-kill").stdout
        assert lab.events("started")
        assert not lab.events("failure")
        assert same_bits(lab.checkpoint()["state"], killed.checkpoint()["state"])
