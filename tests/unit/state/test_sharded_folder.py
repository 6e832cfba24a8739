"""A sharded checkpoint's folder opens whole or by rank, and needs a disk that all hosts share."""

import pytest
from sharded_runs import assert_matches, in_order, plain_loop, whole

import tenure
from harness import ROOT
from tenure.state.folder import write_shards
from tenure.state.opening import CheckpointFolder

pytestmark = pytest.mark.sharded

FIXTURE = ROOT / "tests" / "fixtures" / "version-3"


def test_a_folder_of_format_3_opens_whole_and_in_parts():
    assert_matches(whole(FIXTURE)["state"], *plain_loop(in_order(2)))
    parts = [CheckpointFolder(FIXTURE).shard(rank, 3).entries["state"] for rank in range(3)]
    assert [len(part["model"]["head.weight"].data) for part in parts] == [1, 1, 0]
    assert len({part["seen"].item() for part in parts}) == 3


def test_a_host_that_does_not_see_the_draft_says_what_the_disks_must_be(tmp_path):
    with pytest.raises(tenure.JobError, match="a disk that all hosts share"):
        write_shards(tmp_path / "elsewhere" / ".step-1.draft.partial", {})
