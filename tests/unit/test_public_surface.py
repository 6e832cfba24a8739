"""Programs that follow the user docs keep working: the released names, arguments and flags stay."""

import json

import surface

from harness import ROOT

RELEASED = json.loads((ROOT / "tests" / "fixtures" / "released-surface.json").read_text())


def test_the_public_names_take_the_same_arguments():
    now = surface.names()
    for name, released in RELEASED["names"].items():
        by_position = [each for each in released if each[1].startswith("POSITIONAL")]
        assert [each[:2] for each in now[name][: len(by_position)]] == [e[:2] for e in by_position]
        present = {each[0]: each for each in now[name]}
        for parameter, _, default in released:
            assert default in ("required", present.pop(parameter)[2]), (name, parameter)
        assert all(default != "required" for _, _, default in present.values()), name


def test_the_commands_take_the_same_flags():
    now = surface.flags()
    for command, flags in RELEASED["flags"].items():
        assert set(flags) <= set(now[command])
