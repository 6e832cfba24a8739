"""Which of a script's variables are saved, and how they come back after a restart."""

import torch

from tenure.scripts.variables import Variables
from tenure.state.kept import Kept

read = set()


class Row(list):
    def __iter__(self):
        read.add(id(self))
        return super().__iter__()


def watching(scope):
    variables = Variables(Kept("generation", torch.device("cpu"), None))
    variables.watch({"script": scope})
    return variables


def test_a_snapshot_reads_only_a_few_of_a_scripts_rows():
    scope = {"everything": {"rows": [Row(range(50)) for _ in range(5000)], "losses": []}}
    variables = watching(scope)
    assert variables.state_dict() == {} and 0 < len(read) < 10

    scope["everything"]["losses"].append(0.5)
    assert list(variables.state_dict()) == ["script.everything"]


def test_a_small_table_is_watched_throughout_and_a_large_one_for_its_length():
    scope = {"small": [[0] * 10 for _ in range(500)], "large": [[0] * 100 for _ in range(500)]}
    variables = watching(scope)
    scope["small"][499][9] = 1
    scope["large"].pop()
    assert list(variables.state_dict()) == ["script.small", "script.large"]
