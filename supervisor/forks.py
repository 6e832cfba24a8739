"""This module makes the folder of a fork: a new run that begins at a step of another.

The folder is what the first run's would be after a rewind to that step and a stop, under a new ID.
So an ordinary start continues it, and a rewind can take it back to before the fork. It shares no
file with the first run, which may be live meanwhile and may be deleted afterwards.

Its `run.json` has two keys more than another run's:

    fork        the `name`, `path` and `id` of the first run, and the `step`
    fork_files  the `ForkRules`, which keep its code from writing to the first run's files
"""

import shutil
import uuid
from typing import Any

import attrs

from tenure.actors.template.code import Code
from tenure.files.inheriting import InheritedFiles, ReplayedFiles, inherit_files, named_paths
from tenure.files.records import FileRecords
from tenure.files.rules import ForkRules
from tenure.job.conventions import Conventions
from tenure.job.skips import Skips
from tenure.state import store
from tenure.supervisor.node.edits import is_edited
from tenure.supervisor.policy.events import Rewind
from tenure.supervisor.records import arguments
from tenure.supervisor.records.folder import SUMMARIES, RunFolder
from tenure.supervisor.records.history import History
from tenure.supervisor.records.masking import masked
from tenure.supervisor.records.metrics import copy_until
from tenure.supervisor.records.settings import Settings, migrated

_INHERITED = ("conventions", "launcher", "script", "source")
"""The keys of `run.json` that a fork takes over. The others concern only the first run."""


def copy_records(run: RunFolder, copy: RunFolder, record: dict[str, Any]) -> FileRecords:
    """Gives another folder this `run.json`, and all that is needed to run a run's past code.

    It returns that folder's records of the user's files, and may raise `OSError`.
    """
    drafts = shutil.ignore_patterns("*.partial")
    for folder in (run.provenance, run.private):
        if folder.is_dir():
            shutil.copytree(folder, copy.path / folder.name, ignore=drafts)
    was, now = run.recorded().get("id", ""), record.get("id", "")
    if (pins := run.path / "script" / was).is_dir():
        # A fork's own time of beginning puts its TensorBoard files after those that it inherits.
        left_out = shutil.ignore_patterns("began_s.*") if now != was else None
        shutil.copytree(pins, copy.path / "script" / now, ignore=left_out)
    copy.write_record(record)
    return FileRecords.continued_in(run.path).copy_answers_to(copy.path, now)


def make_fork(
    first: RunFolder,
    fork: RunFolder,
    request: Rewind,
    scratch: RunFolder,
    code: Code,
    home: str,
    replayed_after: int,
) -> InheritedFiles:
    """Fills the fork's empty folder, which may be moved afterwards. It may raise `OSError`.

    The request's step has been reached in `scratch`, whose checkpoint of it is moved to the fork.
    That folder also has what the steps since `replayed_after` wrote. The fork is to run `code`,
    in the working directory `home`.
    """
    step, history, was = request.step, History.read(first), migrated(first)
    state = next((path for _, path in scratch.checkpoint_files()), None)  # Step 0 has none.
    record = _record_of(first, was, history, step, code)
    if state is None and not code.script and is_edited(first, history.stretches[0].code, code):
        # Nothing has been trained yet, so the new code may choose other seeds.
        record |= Conventions(edition=Conventions.recorded_in(was).edition).to_record()
    fork.checkpoints.mkdir(parents=True)
    if state:
        state.rename(fork.store.path_for_step(step, sharded=store.is_sharded(state)))
    records = copy_records(first, fork, record)
    attrs.evolve(
        history,
        stretches=[each for each in history.stretches if each.start.order < (step, True)],
        reached=step,
        skips=request.applied_to(history.skips or Skips()),
        rewind=None,
    ).write(fork)
    if step and first.metrics.exists():
        copy_until(first.metrics, fork.metrics, step)
        if (index := first.path / SUMMARIES).is_dir():  # The start checks it, and cuts it back.
            shutil.copytree(index, fork.path / SUMMARIES, ignore=shutil.ignore_patterns("*.json*"))
    had = [value for args in Settings.recorded_in(was).arguments for value in _values_in(args)]
    rules = named_paths(home, _values_in(masked(code.args)), had)
    earlier = ForkRules.recorded_in(was)
    replayed = ReplayedFiles(scratch.path, replayed_after)
    firsts = FileRecords.continued_in(first.path)
    files = inherit_files(firsts, earlier, records, rules, step, replayed)
    fork.write_record(record | files.rules.to_record())
    return files


def _record_of(
    first: RunFolder, was: dict[str, Any], history: History, step: int, code: Code
) -> dict[str, Any]:
    """Returns the fork's `run.json`, given the first run's.

    The first run's flags become changes that the fork remembers, so its command need not have them.
    """
    settings = Settings.recorded_in(was)
    changed = settings.flags | settings.changed
    if history.stretches and history.stretches[-1].nodes > 1:  # The fork has them on one host.
        changed["ranks"] = history.stretches[-1].ranks
    own = Settings(arguments=[masked(code.args)], declared=settings.declared, changed=changed)
    origin = {"name": first.name, "path": str(first.path), "id": was.get("id"), "step": step}
    inherited = {key: was[key] for key in _INHERITED if key in was}
    return {"id": uuid.uuid4().hex[:12], "fork": origin} | inherited | own.to_record()


def _values_in(args: list[str]) -> list[str]:
    return [value for argument in arguments.parse(args) for value in argument.values]
