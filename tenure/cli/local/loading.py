"""Importing a job into this process."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import attrs

from tenure.actors.template.actor import import_afresh
from tenure.actors.template.code import Code
from tenure.actors.template.script import Script
from tenure.data.datasets import Datasets
from tenure.job.conventions import Conventions
from tenure.job.declaration import Job
from tenure.job.errors import Refused, refusal_of
from tenure.job.summary import JobSummary
from tenure.scripts.consumer import inline_job
from tenure.supervisor.policy.resumption import OtherConventions
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.provenance import Provenance, Record
from tenure.supervisor.records.settings import migrated


def load(code: Code, warn: Callable[[str], None]) -> tuple[Job, JobSummary, Datasets]:
    """Raises `OtherConventions` if a new run of the job needs another seed for its import."""
    with as_refusal(f"importing {code.path}"):
        if code.script:
            job, declared = inline_job(code, code.script)
        else:
            job = import_afresh(code)[0]
            declared = JobSummary.of(job)
    if job._conventions.import_seed != code.conventions.import_seed:
        raise OtherConventions(Conventions(import_seed=job._conventions.import_seed))
    with as_refusal("building the dataset"):
        return job, declared, Datasets(job, warn)


def recorded_code(folder: RunFolder, record: Record, scratch: Path) -> Code:
    """Goes to the folder that it ran in. A script is to write only to the scratch folder."""
    conventions = Conventions.recorded_in(migrated(folder))
    code = attrs.evolve(Provenance(folder).code(record), conventions=conventions)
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
