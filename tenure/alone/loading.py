"""Importing a job into this process."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import attrs

from ..actors.data.datasets import Datasets
from ..actors.errors import Refused, refusal_of
from ..actors.job import Job
from ..actors.summary import JobSummary
from ..actors.template.actor import import_job
from ..actors.template.code import Code
from ..actors.template.script import Script
from ..scripts.consumer import inline_job
from ..supervisor.records.folder import RunFolder
from ..supervisor.records.provenance import Provenance, Record


def load(code: Code, warn: Callable[[str], None]) -> tuple[Job, JobSummary, Datasets]:
    with as_refusal(f"importing {code.path}"):
        if code.script:
            job, declared = inline_job(code, code.script)
        else:
            declared = JobSummary.of(job := import_job(code))
    with as_refusal("building the dataset"):
        return job, declared, Datasets(job, warn)


def recorded_code(folder: RunFolder, record: Record, scratch: Path) -> Code:
    """Goes to the folder that it ran in. A script is to write only to the scratch folder."""
    code = Provenance(folder).code(record)
    with contextlib.suppress(OSError):
        os.chdir(record.folder)
    if not record.is_script:
        return code
    first = folder.recorded()["script"]
    return attrs.evolve(
        code, script=Script(directory=str(scratch), is_new=False, is_check=True, **first)
    )


@contextlib.contextmanager
def as_refusal(doing: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise Refused(refusal_of(error, doing)) from None
