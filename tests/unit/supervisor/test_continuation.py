"""The message about a run that has other arguments."""

from tenure.supervisor.records.settings import argument_difference


def test_a_difference_shows_only_what_differs_with_its_option():
    was = ["--model", "a", "--lr", "0.1", "--epochs", "3"]
    assert argument_difference(was, ["--model", "a", "--lr", "0.2", "--epochs", "3", "--fast"]) == (
        "`--lr 0.1` there and `--lr 0.2` here, none there and `--fast` here"
    )
