"""The help explains every option, and a command shows only the options that apply to it."""

import sys

import pytest
import typer
from typer.testing import CliRunner

from tenure.cli import app
from tenure.cli.options import run_and_arguments
from tenure.job.errors import JobError

COMMANDS = typer.main.get_command(app).commands


def shown(command):
    return {flag for each in COMMANDS[command].params if not each.hidden for flag in each.opts}


def test_every_command_and_option_is_explained_in_a_sentence():
    texts = {name: command.help for name, command in COMMANDS.items()}
    for name, command in COMMANDS.items():
        optional = [each for each in command.params if not (each.hidden or each.required)]
        texts |= {f"{name} {each.name}": each.help for each in optional}
    summaries = {key: (text or "").split("\n\n")[0] for key, text in texts.items()}
    assert [key for key, summary in summaries.items() if not summary.endswith(".")] == []


def test_run_and_start_show_their_own_options_and_say_why_they_refuse_the_others():
    assert shown("start") - shown("run") == {"--workers", "--microbatch", "--slots"}
    assert shown("run") - shown("start") == {"-m", "--module", "--accelerate-config"}
    refused = CliRunner().invoke(app, ["run", "train.py", "--workers", "2"]).exception
    assert "loads its own batches" in str(refused)
    assert "go with `tenure run`" in str(CliRunner().invoke(app, ["start", "-m", "job"]).exception)


def test_an_unknown_option_is_told_where_the_programs_own_go():
    result = CliRunner().invoke(app, ["run", "train.py", "--learning-rate", "1"])
    assert result.exit_code == 2 and "own options go after --" in result.output.splitlines()[-1]


def test_the_shell_is_offered_the_names_of_runs(tmp_path, monkeypatch):
    (tmp_path / "runs" / "baseline").mkdir(parents=True)
    (tmp_path / "runs" / "baseline" / "lock").touch()
    monkeypatch.chdir(tmp_path)
    asking = {"_TENURE_COMPLETE": "complete_bash", "COMP_WORDS": "tenure stop basel"}
    result = CliRunner().invoke(app, env=asking | {"COMP_CWORD": "2"}, prog_name="tenure")
    assert result.output.split() == ["baseline"]


def test_a_runs_name_before_the_separator_is_not_among_the_new_arguments(monkeypatch):
    def divided(*words):
        monkeypatch.setattr(sys, "argv", ["tenure", "replace", *words])
        return run_and_arguments([word for word in words if word != "--"])

    assert divided("baseline", "--", "lr=1") == ("baseline", ["lr=1"])
    assert (divided("baseline"), divided("--")) == (("baseline", None), (None, []))
    with pytest.raises(JobError, match="go after --"):
        divided("lr=1")
