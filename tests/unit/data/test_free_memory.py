"""How much memory the slots may take."""

import pytest

from tenure.data.slots import memory


@pytest.mark.parametrize(
    ("line", "folder", "files"),
    [
        ("0::/jobs/ours", "", ("memory.max", "memory.current", "")),
        (
            "4:memory:/jobs/ours",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ),
    ],
)
def test_a_cgroup_above_ours_limits_the_free_memory(tmp_path, line, folder, files):
    limit, usage, prefix = files
    (tmp_path / "membership").write_text(f"3:cpu:/other\n{line}\n")
    for path, most in (("jobs", "1000"), ("jobs/ours", "max")):
        group = tmp_path / folder / path
        group.mkdir(parents=True)
        (group / limit).write_text(most)
        (group / usage).write_text("700")
        (group / "memory.stat").write_text(f"anon 600\n{prefix}inactive_file 100\n")
    assert list(memory.cgroup_free_bytes(tmp_path / "membership", tmp_path)) == [400]
