"""`tenure list` sets runs side by side, by what tells them apart, within the terminal's width."""

import math

from tenure.cli.listing import listing_lines


def run(name, args="", **fields):
    usual = {"state": "completed", "step": 9, "total_steps": 9, "job": "/p/train.py", "ranks": 1}
    own = {"name": name, "dir": f"/p/runs/{name}", "args": args.split(" ") if args else []}
    return usual | own | {"logged": {"loss": 0.5}, "fork": None, "held_gpus": []} | fields


def words(runs, width=80):
    return [line.split() for line in listing_lines(runs, width)]


def test_only_the_arguments_that_differ_get_a_column_in_any_form():
    origin = {"name": "a", "step": 4}
    runs = [
        run("a", "--seed 1 --lr 0.1 model.depth=2"),
        run("b", "--seed=1 --lr=0.2", state="running", step=5, fork=origin, logged={"loss": None}),
    ]
    assert words(runs) == [
        ["NAME", "STATE", "STEP", "loss", "--lr", "model.depth=", "FORK", "OF"],
        ["a", "completed", "9", "0.5", "0.1", "2", "-"],
        ["b", "running", "5/9", "nan", "0.2", "default", "a@4"],
    ]


def test_another_files_arguments_are_no_difference_and_a_runs_hosts_are_one_row():
    follower = run("b", job="/p/job.py", dir="/p/runs/b/node-1")
    header, *rows = words(
        [run("a", "--lr 1", held_gpus=[0, 1]), run("b", job="/p/job.py"), follower]
    )
    assert header[3:] == ["GPUS", "loss", "FILE"]
    assert [(row[0], row[3]) for row in rows] == [("a", "0,1"), ("b", "-")]


def test_a_wide_table_keeps_what_matters_and_names_the_rest():
    logged = {f"grad_norm_{n}": 1.0 for n in range(20)} | {"val_loss": 2.0, "loss": 1.0}
    runs = [run(f"r{n}", f"--data /a/very/long/shared/path/{n}/x", logged=logged) for n in (1, 2)]
    *table, note = listing_lines(runs, 80)
    assert max(map(len, table)) <= 80 and "--wide also shows grad_norm_" in note
    assert {"loss", "val_loss", "--data"} <= set(table[0].split())
    assert table[1].endswith("/path/1/x") and table[2].endswith("/path/2/x")
    assert len(words(runs, math.inf)[0]) == 3 + len(logged) + 1


def test_the_users_text_stays_text_on_one_line():
    lines = list(listing_lines([run("a", "--tag \x1b[2J\n[red]"), run("b")], 80))
    assert lines[1].endswith("␛[2J [red]")
