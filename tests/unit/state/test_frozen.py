"""Frozen weights are copied once, may be left out of a file, and are never stale."""

import pytest
import torch
from keeping import through_a_file, written

import tenure
from tenure.state.buffers import SnapshotMemory, items_in
from tenure.state.kept import Kept
from tenure.state.portable import StateDicts
from tenure.state.reader import Reader
from tenure.state.writer import MappedBuffer


def entered(saved=None, code="code", seed=0, leaves_out=False, device="cpu"):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(
        torch.nn.Linear(300, 300).requires_grad_(False), torch.nn.Linear(3, 1)
    ).to(device)
    kept = Kept(code, torch.device(device), saved, leaves_out_frozen=leaves_out)
    kept.add("model", model)
    kept.restore()
    return model, kept


WRITES = {
    "data": lambda weight: weight.data[7, 7].add_(1),
    "numpy": lambda weight: weight.numpy().__setitem__((7, 7), 5),
    "swap": lambda weight: weight.data.copy_(weight.roll(1, 0)),
    "assigned": lambda weight: setattr(weight, "data", weight + 1),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_frozen_weight_is_stored_once_until_it_has_changed_in_whatever_way(write):
    model, kept = entered()
    buffer = MappedBuffer(SnapshotMemory.private())

    def take():
        buffer.memory = buffer.memory.knowing([buffer.memory])
        buffer.memory.sweep()
        buffer.write(kept.capture())
        assert Reader(buffer.memory)["state"]["model"]["0.weight"].equal(model[0].weight)
        return [item.offset for item in items_in(buffer.memory.table())]

    assert take() == take() == [0]
    before = model[0].weight.clone()
    for change in (write, lambda weight: weight.data.copy_(before)):
        change(model[0].weight)
        assert take() == []


@pytest.mark.parametrize(("seed", "is_written"), [(0, False), (1, True)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def test_a_restore_writes_a_frozen_weight_only_if_it_differs(device, seed, is_written):
    model, kept = entered(device=device)
    model[1].weight.data += 1
    again, _ = entered(written(kept.capture()), seed=seed, device=device)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert (again[0].weight._version > model[0].weight._version) == is_written


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_frozen_weight_that_changed_before_the_first_snapshot_is_restored(write):
    model, kept = entered()
    write(model[0].weight)
    again, _ = entered(written(kept.capture()))
    assert again[0].weight.equal(model[0].weight)


def test_a_checkpoint_leaves_out_what_the_job_makes_again_and_checks_that_it_does(tmp_path):
    model, kept = entered(leaves_out=True)
    model[0].bias.data += 1
    model[1].weight.data += 1
    saved = through_a_file(written(kept.capture()), path := tmp_path / "step.pt")
    file = torch.load(path, weights_only=True)
    assert file["tenure"]["format"] == 4 and "0.weight" not in file["state"]["model"]
    assert path.stat().st_size < 10_000
    saved = through_a_file(saved, path)  # As when a run is stopped before its first snapshot.
    for leaves_out in (True, False):
        again, _ = entered(saved, "later", leaves_out=leaves_out)
        torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    with pytest.raises(tenure.JobError, match=r"leaves out the frozen model\.0\.weight"):
        entered(saved, "later", seed=1)


@pytest.mark.parametrize("kind", ["FullyShardedDataParallel", "DeepSpeedEngine"])
def test_other_wrappers_with_sharded_state_are_refused_by_name(kind):
    inside = torch.nn.Sequential(type(kind, (torch.nn.Module,), {})())
    with pytest.raises(tenure.JobError, match=rf"Tenure cannot save \({kind}\); use fully_shard"):
        Kept("code", torch.device("cpu"), None).add("model", inside)


def test_a_weight_of_a_subclass_counts_as_frozen_as_a_quantized_one_must():
    class Packed(torch.nn.Parameter):
        pass

    layer = torch.nn.Module()
    layer.weight = Packed(torch.zeros(1 << 16, dtype=torch.uint8), requires_grad=False)
    state_dicts = StateDicts()
    state_dicts.collect({"layer": layer}, None)
    assert state_dicts.frozen == {layer.weight.data_ptr()}
