"""What a host tells the others of itself, and how two hosts may differ."""

import hashlib
import importlib.metadata
import os
from pathlib import Path

import attrs

from tenure.supervisor.launch import Launch
from tenure.supervisor.node.generations import Generation
from tenure.supervisor.node.protocol import Digests, Profile
from tenure.supervisor.node.staging import Deployment
from tenure.supervisor.policy.events import ReplaceRequest
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.masking import masked
from tenure.supervisor.records.settings import migrated


def version() -> str:
    try:
        return importlib.metadata.version("tenure")
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def profile(deployment: Deployment) -> Profile:
    plan, generation = deployment.plan, deployment.generation
    facts = {
        "seed": plan.outline.seed,
        "batch size": plan.outline.batch_size,
        "dataset length": plan.lengths.dataset,
        "sample order": plan.facts()["order"],
        "drop_last setting": plan.outline.drop_last,
        "number of lanes": plan.lengths.lanes,
        "size of the evaluation sets": plan.lengths.sets,
        "evaluation batch size": plan.outline.group_size,
        "number of steps between evaluations": plan.schedule.evaluate_every,
        "initial evaluation": plan.schedule.evaluate_initially,
        "number of steps": plan.schedule.total_steps if plan.outline.steps is not None else None,
        "number of epochs": plan.outline.epochs,
        "number of ranks": plan.outline.ranks,
        "model_parallel setting": plan.outline.model_parallel,
        "microbatch": plan.outline.microbatch,
        "device": "CUDA" if plan.cuda else "the CPU",
    }
    return Profile(facts, code_of(generation), masked(generation.code.args))


def code_of(generation: Generation) -> Digests:
    return {
        "" if module == generation.description.module else module: (
            Path(source.path).name,
            hashlib.sha256(source.text.replace(b"\r\n", b"\n")).hexdigest(),
        )
        for module, source in generation.code.sources.items()
    }


def edited(ours: Digests, theirs: Digests) -> list[str]:
    """The files that differ. A module that only one side has imported so far is not compared."""
    return [
        name for key, (name, digest) in ours.items() if key in theirs and theirs[key][1] != digest
    ]


def with_checkpoints(found: Profile, folder: RunFolder, fresh: bool) -> Profile:
    if fresh or not (files := folder.reachable_checkpoints()):
        return attrs.evolve(found, fresh=fresh)
    step, path = files[0]
    return attrs.evolve(found, newest_step=step, record=migrated(RunFolder(path.parent.parent)))


def difference(ours: Profile, theirs: Profile, node: int) -> str:
    """Empty if they agree."""
    parts = [
        f"the {name} is {theirs.facts.get(name)} on host {node} and {value} on host 0"
        for name, value in ours.facts.items()
        if theirs.facts.get(name) != value
    ]
    if files := edited(ours.code, theirs.code):
        parts.append(f"the job code ({', '.join(files)}) differs between host {node} and host 0")
    return "; ".join(parts)


def portable(job: str | None, launch: Launch) -> str | None:
    """A job file's path from the folder of the one that was started, which hosts may not share."""
    return job and os.path.relpath(job, os.path.dirname(launch.code.path))


def localised(wish: ReplaceRequest, launch: Launch) -> ReplaceRequest:
    folder = os.path.dirname(launch.code.path)
    return attrs.evolve(wish, job=wish.job and os.path.join(folder, wish.job))
