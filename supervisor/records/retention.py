"""This module reads and writes `retention.json`, the record of which checkpoints a run keeps."""

import contextlib
import json

import cattrs

from tenure.job.declaration import Policy
from tenure.job.errors import JobError
from tenure.supervisor.policy.retention import Retention
from tenure.supervisor.records.folder import RunFolder, write_json

_STRICT = cattrs.Converter(forbid_extra_keys=True)  # A misspelt rule must not count as no rule.


def read_retention(folder: RunFolder) -> Retention:
    """Returns the folder's record, or raises `JobError` if that is damaged.

    Without a record nobody knows why the present checkpoints were kept, so they all stay.
    """
    try:
        found = _STRICT.structure(json.loads(folder.retention.read_bytes()), Retention)
        # Making a policy checks the rules' values.
        Policy(keep_last=found.keep_last, keep_every=found.keep_every, keep_best=found.keep_best)  # type: ignore[arg-type]
    except FileNotFoundError:
        return Retention(since=max((step + 1 for step, _ in folder.checkpoint_files()), default=0))
    except (cattrs.BaseValidationError, ValueError, TypeError, AttributeError, OSError) as error:
        is_listed = isinstance(error, cattrs.BaseValidationError)
        cause = "; ".join(cattrs.transform_error(error)) if is_listed else error
        raise JobError(
            f"{folder.retention} cannot be read ({cause}); mend it, or remove it, which keeps "
            "every checkpoint that is there now"
        ) from None
    return found


def write_retention(folder: RunFolder, retention: Retention) -> None:
    write_json(folder.retention, cattrs.unstructure(retention))


def update_retention(folder: RunFolder, retention: Retention) -> None:
    """Writes `retention.json` unless it says the same already. The mirror copies every write."""
    with contextlib.suppress(OSError):
        if folder.retention.read_text() == json.dumps(cattrs.unstructure(retention)):
            return
    write_retention(folder, retention)
