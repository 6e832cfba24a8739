"""A host's record of the code that it runs, and bringing recorded code back for a replay."""

import attrs

from tenure.actors.template.script import Libraries
from tenure.job.errors import JobError
from tenure.supervisor.node.context import Context
from tenure.supervisor.node.generations import Generation
from tenure.supervisor.node.staging import Candidate, Deployment, lengths_of
from tenure.supervisor.plan import make_plan, override, sample_difference
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.history import Stretch
from tenure.supervisor.records.provenance import Provenance, Record, record_of


class Recorder:
    def __init__(self, folder: RunFolder) -> None:
        self._provenance = Provenance(folder)
        self._records: dict[Generation, tuple[str, Record]] = {}
        self._sizes: dict[Generation, tuple[int, int]] = {}

    def note(self, adopted: Candidate) -> None:
        """To be called often, since running code may import and read more."""
        generation, plan, data = attrs.astuple(adopted.deployment, recurse=False)
        if generation not in self._records:
            self._records = {key: value for key, value in self._records.items() if key is data}
            older = self._records[data][0] if data in self._records else ""
            record = record_of(generation.code, generation.number, plan.outline, plan.cuda, older)
            self._records[generation] = adopted.tag, record
            self._sizes.clear()
        for each, (tag, record) in self._records.items():
            if self._sizes.get(each) != (sizes := (len(each.code.sources), len(each.files))):
                self._sizes[each] = sizes
                self._provenance.write(tag, record, each.code, each.files)


async def revive(context: Context, now: Deployment, tag: str, stretch: Stretch) -> Candidate:
    """Raises `JobError` if its steps cannot be run as they were."""
    provenance, nodes = Provenance(context.folder), now.plan.nodes
    record = provenance.read(stretch.code)
    if stretch.ranks % nodes or (now.plan.lanes and stretch.nodes != nodes):
        raise JobError(f"they ran on {stretch.nodes} hosts, and the run now has {nodes}")
    generation = await _load(context, now, provenance, record)
    older = provenance.read(record.data) if record.data else None
    data = await _load(context, now, provenance, older) if older else generation
    settings = {"ranks": stretch.ranks // nodes, "workers": now.plan.outline.workers}
    outline = override(generation.description.outline, record.settings | settings)
    lengths = await lengths_of(context, data)
    lengths = attrs.evolve(lengths, sets={name: lengths.sets[name] for name in outline.sets})
    plan = make_plan(outline, lengths, generation.description.gpus, nodes, now.plan.node)
    if difference := sample_difference(now.plan.facts(), plan.facts()):
        raise JobError(difference)
    if plan.cuda != (record.device == "cuda"):
        raise JobError(f"they ran on {'a GPU' if record.device == 'cuda' else 'the CPU'}")
    if changed := record.changed_packages():
        context.journal.warn_once(f"the replay may not be exact: {', '.join(changed[:8])}")
    plan = attrs.evolve(plan, microbatch=stretch.microbatch)
    return Candidate(tag, Deployment(generation, plan, data), is_past=True)


async def _load(
    context: Context, now: Deployment, provenance: Provenance, record: Record
) -> Generation:
    script = now.generation.code.script
    script = script and attrs.evolve(script, libraries=Libraries(), is_new=False)
    code = attrs.evolve(provenance.code(record, now.generation.code.args), script=script)
    code = attrs.evolve(code, aliases=(*code.aliases, *now.generation.code.aliases))
    generation = await context.templates.load(code, record.generation)
    for path, checksum in record.files.items():
        if generation.files.setdefault(path, checksum) != checksum:
            raise JobError(f"their code read {path}, which has changed since")
    return generation
