"""An argument list is read as named values, and one value is set in the script's own form."""

import argparse
import shlex

import pytest

from tenure.job.errors import JobError
from tenure.supervisor.records.arguments import (
    describe_changes,
    differences,
    named_values,
    with_settings,
)
from tenure.supervisor.records.script_options import read_options

ARGPARSE = """
parser = argparse.ArgumentParser()
parser.add_argument("data", nargs="?")
parser.add_argument("-l", "--learning-rate", type=float, dest="lr", default=0.1)
parser.add_argument("--warmup_steps", type=int, default=0)
parser.add_argument("--model", default="mlp")
parser.add_argument("--widths", type=int, nargs="+")
parser.add_argument("--betas", type=float, nargs=2)
parser.add_argument("--tag", action="append")
parser.add_argument("--amp", action="store_true")
parser.add_argument("--no-shuffle", action="store_false", dest="shuffle")
parser.add_argument("--no-cuda", action="store_true")
parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
"""
HYDRA = "import hydra\n@hydra.main(config_name='c')\ndef main(cfg): ..."
TRAINER = "from transformers import HfArgumentParser\nHfArgumentParser(A).parse_json_file(f)"
COMMANDS = ARGPARSE + "parser.add_subparsers().add_parser('fit').add_argument('--epochs')"


def changed(source, line, *settings):
    return shlex.join(with_settings(shlex.split(line), settings, read_options([source])))


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("--learning-rate 1e-4 --seed=3 -b 8", {"learning_rate": "1e-4", "seed": "3", "b": "8"}),
        ("--amp --widths 64 32 --8bit", {"amp": "true", "widths": "64 32", "8bit": "true"}),
        ("--low -1e-4 --range -.5 -inf", {"low": "-1e-4", "range": "-.5 -inf"}),
        ("a.lr=1 +b=[1,2] ++c= ~d", {"a.lr": "1", "b": "[1,2]", "c": "", "d": "removed"}),
        ("-m lr=1 -cn x seed=2", {"m": "true", "lr": "1", "cn": "x", "seed": "2"}),
        ("--filter a=b --tag x --tag y", {"filter": "a=b", "tag": "x y"}),
        ("fit ~/d --k=v x -- --y", {"#1": "fit", "#2": "~/d", "k": "v", "#3": "x", "#4": "--y"}),
        ("--prompt '- a list' -", {"prompt": "- a list -"}),
    ],
)
def test_a_list_is_read_as_named_values(line, values):
    assert named_values(shlex.split(line)) == values


def test_only_values_differ_and_not_their_form_or_order():
    lists = [["--a-b", "1", "--lr", "2"], ["--lr=3", "--a_b=1"], ["a_b=1", "--amp"]]
    assert differences(lists) == {"lr": ["2", "3", None], "amp": [None, None, "true"]}
    assert describe_changes(lists[0], lists[2]) == ["lr: 2 → default", "amp: default → true"]


@pytest.mark.parametrize(
    "line",
    [
        "",
        "-l 0.5 --warmup_steps=5 --amp d.txt --no-shuffle --no-cuda --no-compile",
        "--widths 1 2 3 --learning-rate=2 --model cnn d.txt --compile --learn 0.5",
        "--betas 0.1 0.2 d.txt --tag a --am",
        "--model=cnn -- d.txt",
    ],
)
@pytest.mark.parametrize(
    ("setting", "name", "value"),
    [
        ("learning_rate=1e-4", "lr", 1e-4),
        ("lr=-1e-4", "lr", -1e-4),
        ("warmup-steps=7", "warmup_steps", 7),
        ("model=a b=c", "model", "a b=c"),
        ("widths=8 4", "widths", [8, 4]),
        ("betas=0.9 0.99", "betas", [0.9, 0.99]),
        ("tag=b", "tag", ["b"]),
        ("amp=true", "amp", True),
        ("amp=False", "amp", False),
        ("shuffle=true", "shuffle", True),
        ("shuffle=0", "shuffle", False),
        ("no_shuffle=true", "shuffle", False),
        ("cuda=false", "no_cuda", True),
        ("no_cuda=false", "no_cuda", False),
        ("compile=false", "compile", False),
        ("compile=true", "compile", True),
    ],
)
def test_argparse_finds_that_one_value_changed_and_no_other(line, setting, name, value):
    scope = {"argparse": argparse}
    exec(ARGPARSE, scope)
    before = vars(scope["parser"].parse_args(shlex.split(line)))
    after = vars(scope["parser"].parse_args(shlex.split(changed(ARGPARSE, line, setting))))
    assert after == before | {name: value}


@pytest.mark.parametrize(
    ("source", "line", "setting", "expected"),
    [
        (HYDRA, "", "optimizer.lr=1", "optimizer.lr=1"),
        (HYDRA, "+a=1 b=2", "a=3", "+a=3 b=2"),
        (HYDRA, "a=1 -cn big", "+new=2", "a=1 +new=2 -cn big"),
        (TRAINER, "--seed 1", "learning-rate=2", "--seed 1 --learning_rate 2"),
        (TRAINER, "--bf16 --seed 1", "bf16=false", "--bf16 false --seed 1"),
        ("import tyro", "--amp", "amp=false", "--no-amp"),
        ("import typer", "", "batch_size=2", "--batch-size 2"),
        ("@click.option('--amp/--no-amp')\ndef f(): ...", "--amp", "amp=off", "--no-amp"),
        ("'--go-fast' in sys.argv", "", "go_fast=true", "--go-fast"),
        (COMMANDS, "fit", "model=cnn", "--model cnn fit"),
        (COMMANDS, "fit", "epochs=2", "fit --epochs 2"),
        (ARGPARSE + "library.add_options(parser)", "", "other=1", "--other 1"),
        ("", "--lr 1 d.txt --amp", "lr=2", "--lr 2 d.txt --amp"),
        ("", "--widths 1 2 --amp", "widths=3", "--widths 3 --amp"),
        ("", "--lr 1 --amp", "amp=false", "--lr 1"),
        ("", "--options a=1 b=2", "a=3", "--options a=3 b=2"),
    ],
)
def test_a_value_is_set_in_the_form_of_the_scripts_library(source, line, setting, expected):
    assert changed(source, line, setting) == expected


@pytest.mark.parametrize(
    ("source", "line", "setting", "error"),
    [
        (ARGPARSE, "", "lerning_rate=1", "takes no argument lerning_rate; did you mean learning_r"),
        (ARGPARSE + "args, _ = parser.parse_known_args()", "", "x=1", "no argument x, only amp, "),
        (ARGPARSE, "", "amp=2", "set it to true or false"),
        (ARGPARSE, "a.txt", "data=b.txt", "goes by its position"),
        (ARGPARSE, "--tag a --tag b", "tag=c", "several times"),
        (TRAINER, "all.json", "seed=1", "edit seed there"),
        ("", "--model a d.txt", "model=b", "not clear how many values"),
        (ARGPARSE, "--stray 1", "stray=2", "takes no argument stray"),
        ("RATE = 0.1", "", "rate=1", "reads no arguments, so change rate in its source"),
        ("", "", "amp", "NAME=VALUE"),
        ("", "", "=1", "NAME=VALUE"),
    ],
)
def test_what_cannot_be_set_is_refused_with_the_reason(source, line, setting, error):
    with pytest.raises(JobError, match=error):
        changed(source, line, setting)
