"""The free memory of a process whose cgroups have limits."""

from pathlib import Path

import pytest

from shellcamp.core import host

VERSIONS = [
    ("", "memory.max", "memory.current", "inactive_file", "max"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file", str(1 << 62)),
]


@pytest.mark.parametrize(("controller", "limit", "usage", "cached", "unlimited"), VERSIONS)
@pytest.mark.parametrize("limited", ["", "job", "job/step"])
def test_a_limit_counts_at_any_level_less_what_all_processes_hold(
    monkeypatch, limited, controller, limit, usage, cached, unlimited
):
    Path("own").write_text(f"3:cpuset:/other\n0:{controller}:/job/step\n")
    monkeypatch.setattr(host, "_OWN_CGROUPS", Path("own"))
    monkeypatch.setattr(host, "_CGROUP_MOUNT", Path("mount"))
    for level in ("", "job", "job/step"):
        folder = Path("mount", controller, level)
        folder.mkdir(parents=True)
        (folder / limit).write_text("8000\n" if level == limited else f"{unlimited}\n")
        (folder / usage).write_text("7000\n")
        (folder / "memory.stat").write_text(f"anon 5000\n{cached} 2000\n")
    assert host.free_memory() == 3000
