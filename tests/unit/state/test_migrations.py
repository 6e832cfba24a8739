"""What earlier releases stored is read in the current form.

`released_pickles.json` has pickles of Tenure's public objects, made by the commits that it names.
"""

import base64
import io
import json
import pickle
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch

import tenure
from tenure.job.errors import JobError
from tenure.state import checkpoint, migrations, opening
from tenure.state.sources import ImportKind

FIXTURES = Path(__file__).parents[2] / "fixtures"
PICKLES = json.loads(Path(__file__).with_name("released_pickles.json").read_text())


def released(name, commit="691b847"):
    return base64.b64decode(PICKLES[commit][name])


def as_tensor(pickled):
    return torch.frombuffer(bytearray(pickled), dtype=torch.uint8)


def old_file(path, run_state, block=None, **more):
    contents = {"state": {}, "run_state": run_state, "constructed": {}, **more}
    torch.save(contents | {"tenure": {"format": 1, "step": 7, **(block or {})}}, path)
    return path


@pytest.mark.parametrize("commit", PICKLES)
def test_a_released_pickle_of_a_public_object_comes_back(tmp_path, commit):
    markers = {name: {"__pickle__": as_tensor(released(name, commit))} for name in PICKLES[commit]}
    found = checkpoint.read(old_file(tmp_path / "a.pt", markers))[0].entries["run_state"]
    assert type(found["policy"]) is tenure.Policy and found["policy"].retries == 5
    assert type(found["error"]) is tenure.JobError
    assert found["blur"] is tenure.gaussian_blur_3d
    assert found["augmentation"].noise == (0.0, 0.5)
    assert type(found["batch"]) is tenure.StreamBatch and found["batch"].epoch == 2
    assert found["stream"].source == "era.zarr"
    assert type(found["evaluation"]) is tenure.Evaluation and found["evaluation"].batch_size == 4
    assert type(found["job"]) is tenure.Job and found["job"].steps == 9


def test_a_linked_pickle_finds_a_class_that_has_moved(tmp_path):
    pickled = b"(ctenure.actors.data.streams.needs\nNeeds\nl."
    linked = {"pickle": as_tensor(pickled), "parts": []}
    path = old_file(tmp_path / "a.pt", {"kind": {"__linked__": 0}}, linked=linked)
    assert checkpoint.read(path)[0].entries["run_state"] == {"kind": tenure.Needs}


def test_a_file_of_the_users_finds_a_class_that_has_moved_only_if_trusted(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tenure.StreamBatch, "__module__", "tenure.actors.data.streams.batch")
        patch.setitem(sys.modules, "tenure.actors.data.streams.batch", tenure)
        torch.save({"batch": tenure.StreamBatch()}, tmp_path / "a.pt")
    state, _ = checkpoint.read(tmp_path / "a.pt", ImportKind(is_trusted=True))
    assert type(state.entries["state"]["batch"]) is tenure.StreamBatch
    with pytest.raises(JobError, match="--trust"):
        checkpoint.read(tmp_path / "a.pt", ImportKind())


def test_a_saved_iterator_state_is_rewritten_with_the_current_names(tmp_path):
    state = base64.b64encode(zlib.compress(released("batch"))).decode()
    path = old_file(tmp_path / "a.pt", {}, {"bookmarks": [[0, 1, 2, 3, state]]})
    ((*place, state),) = opening.read_block(path)["bookmarks"]
    assert place == [0, 1, 2, 3]
    assert type(pickle.loads(zlib.decompress(base64.b64decode(state)))) is tenure.StreamBatch
    assert opening.read_block(path, ImportKind())["bookmarks"] == []


def test_every_name_that_the_first_release_exported_is_found():
    for name, module in json.loads((FIXTURES / "released-modules.json").read_text()).items():
        pickled = io.BytesIO(f"c{module}\n{name}\n.".encode())
        assert migrations.MigratingUnpickler(pickled).load() is getattr(tenure, name)


def test_every_private_class_that_has_moved_is_found():
    for stored, present in migrations._MOVED_PRIVATE_CLASSES.items():
        module, name = stored.split(":")
        pickled = io.BytesIO(f"c{module}\n{name}\n.".encode())
        found = migrations.MigratingUnpickler(pickled).load()
        assert f"{found.__module__}:{found.__name__}" == present


@pytest.mark.parametrize("fixture", ["version-1.pt", "version-3"])
def test_a_stored_block_gets_the_keys_that_it_left_out(fixture):
    block = opening.read_block(FIXTURES / fixture)
    assert block["conventions"] == {"edition": 1}
    assert block["skips"] == {"asked": [], "bad": []}
    assert (block["last_finite"], block["bookmarks"]) == (block["step"], [])


def test_settings_are_worked_out_from_the_generations():
    generations = [
        migrations.PastGeneration(1, ["--lr=1"], {"ranks": 1, "microbatch": 4}),
        migrations.PastGeneration(2, ["--lr=2"], {"ranks": 2, "microbatch": 4}),
    ]
    assert migrations.settings_from_provenance(generations) == {
        "arguments": [["--lr=1"], ["--lr=2"]],
        "flags": {"ranks": 1, "microbatch": 4},
        "changed": {"ranks": 2},
    }


def test_an_origin_from_before_the_trust_flag_is_trusted():
    assert migrations.upgrade_history({"origin": {"step": 0}})["origin"]["is_trusted"]
    assert not migrations.upgrade_history({"origin": {"is_trusted": False}})["origin"]["is_trusted"]


def test_the_supervisor_can_import_the_migrations_and_the_store_without_torch():
    code = "import sys, tenure.state.migrations, tenure.state.store; exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
