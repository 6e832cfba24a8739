"""Code that exits is quoted in its own words."""

import argparse
import sys

import pytest

from tenure.job.errors import refusal_of


def with_argparse():
    parser = argparse.ArgumentParser(prog="train.py")
    parser.add_argument("--lr", type=float)
    parser.parse_args(["--lr", "fast"])


def with_hydra():
    from hydra._internal.utils import run_and_report
    from hydra.errors import ConfigCompositionException

    def compose():
        raise ConfigCompositionException("Could not override 'rate'.\nTo append use +rate=1")

    run_and_report(compose)


def with_typer():
    import typer

    def train(lr: float = 0.1): ...

    app = typer.Typer()
    app.command()(train)
    app(["--size"])


def after_an_error():
    try:
        open("/no/such/data")  # noqa: SIM115
    except OSError:
        sys.exit(3)


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (with_argparse, "failed: train.py: error: argument --lr: invalid float value: 'fast'"),
        (with_hydra, "failed: Could not override 'rate'. To append use +rate=1"),
        (with_typer, "failed: No such option"),
        (lambda: sys.exit("there is\nno data"), "failed: there is no data"),
        (after_an_error, "failed: sys.exit(3) after FileNotFoundError: [Errno 2]"),
        (lambda: sys.exit(2), "called sys.exit(2)"),
    ],
)
def test_an_exit_is_reported_with_the_complaint_behind_it(code, reason):
    with pytest.raises(SystemExit) as raised:
        code()
    refusal = refusal_of(raised.value, "importing")
    assert refusal.reason.startswith(f"importing {reason}")
    assert ("Traceback" in refusal.detail) == (code is after_an_error)
    assert refusal.is_unexplained == reason.startswith("called")
