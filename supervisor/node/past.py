"""Records the code that a host runs, and imports recorded code again for a rewind's replay."""

import attrs

from tenure.job.errors import JobError
from tenure.job.kinds import SourceKind
from tenure.supervisor.node.context import Context
from tenure.supervisor.node.replacement import measure_data
from tenure.supervisor.plan import make_plan, override, sample_difference
from tenure.supervisor.policy.generation import Generation, ImportedJob
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.history import Stretch
from tenure.supervisor.records.provenance import GenerationRecord, Provenance, record_of


class Recorder:
    """Keeps the run folder's copy of the adopted code, and of the workers' code, up to date."""

    def __init__(self, folder: RunFolder) -> None:
        self._provenance = Provenance(folder)
        self._records: dict[ImportedJob, tuple[str, GenerationRecord]] = {}
        """For each import that still runs, the ID of its generation and its record."""
        self._written: dict[ImportedJob, tuple[object, ...]] = {}
        """How many modules and files each had when its record was last written, and its script."""

    def note(self, adopted: Generation) -> None:
        """Writes what is new. It is called often, since running code may import and read more."""
        if adopted.job not in self._records:
            self._begin_record(adopted)
        for job, (generation_id, record) in self._records.items():
            counts = len(job.code.sources), len(job.files), job.code.script
            if self._written.get(job) != counts:
                self._written[job] = counts
                self._provenance.write(generation_id, record, job.code, job.files)

    def _begin_record(self, adopted: Generation) -> None:
        older = self._records.get(adopted.data_job)  # It is there if the workers run older code.
        data_id = older[0] if older else ""
        plan = adopted.plan
        record = record_of(adopted.job.code, adopted.number, plan.summary, plan.cuda, data_id)
        self._records = {adopted.data_job: older} if older else {}
        self._records[adopted.job] = adopted.id, record
        self._written.clear()


async def import_recorded(
    context: Context, adopted: Generation, generation_id: str, stretch: Stretch
) -> Generation:
    """Returns a generation that takes these past steps as they were taken, or raises `JobError`."""
    provenance, present = Provenance(context.folder), adopted.plan
    record = provenance.read(stretch.code)
    # A stream's lanes are dealt out to the hosts, so another number of hosts splits it otherwise.
    is_resplit = present.kind is SourceKind.STREAMED and stretch.nodes != present.nodes
    if stretch.ranks % present.nodes or is_resplit:
        raise JobError(f"they ran on {stretch.nodes} hosts, and the run now has {present.nodes}")
    job = data_job = await _import(context, adopted.job, provenance, record)
    if record.data:
        data_job = await _import(context, adopted.job, provenance, provenance.read(record.data))
    settings = {"ranks": stretch.ranks // present.nodes, "workers": present.summary.workers}
    summary = override(job.description.summary, record.settings | settings)
    lengths = await measure_data(context, data_job)
    lengths = attrs.evolve(lengths, sets={name: lengths.sets[name] for name in summary.sets})
    plan = make_plan(summary, lengths, job.description.gpus, present.nodes, present.node)
    if difference := sample_difference(present.facts(), plan.facts()):
        raise JobError(difference)
    if plan.cuda != (record.device == "cuda"):
        raise JobError(f"they ran on {'a GPU' if record.device == 'cuda' else 'the CPU'}")
    if changed := record.changed_packages():
        packages = ", ".join(changed[:8])
        context.journal.warn_once(
            f"the replay may not be exact, as packages have changed: {packages}"
        )
    return Generation(
        id=generation_id,
        number=record.generation,
        plan=attrs.evolve(plan, microbatch=stretch.microbatch),
        job=job,
        data_job=data_job,
        is_recorded=True,
    )


async def _import(
    context: Context, present: ImportedJob, provenance: Provenance, record: GenerationRecord
) -> ImportedJob:
    """Imports recorded source, and checks that the files which it read are still the same."""
    code = provenance.code(record, present.code.args)
    code = attrs.evolve(code, aliases=(*code.aliases, *present.code.aliases))
    job = await context.templates.load(code, record.generation)
    for path, checksum in record.files.items():
        if job.files.setdefault(path, checksum) != checksum:
            raise JobError(f"their code read {path}, which has changed since")
    return job
