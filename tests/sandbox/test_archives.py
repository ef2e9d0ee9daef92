"""Archives that pass between the host and a sandbox lead nowhere else, and wait on disk."""

import io
import os
import tarfile

from hypothesis import given, settings
from hypothesis import strategies as st

from shellcamp.sandbox import archives
from tests.support.tasks import write_task

PATHS = st.lists(st.sampled_from(["a", "b", "..", ".", ""]), min_size=1, max_size=4).map("/".join)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.tuples(PATHS, st.none() | PATHS), max_size=5))
def test_no_sifted_archive_leads_outside(entries):
    raw = io.BytesIO()
    with tarfile.open(fileobj=raw, mode="w") as archive:
        for name, target in entries:
            member = tarfile.TarInfo(f"top/{name}")
            member.type, member.linkname = (
                (tarfile.DIRTYPE, "") if target is None else (tarfile.SYMTYPE, target)
            )
            archive.addfile(member)
    with archives.sanitize(raw, "new")[0] as safe, tarfile.open(fileobj=safe) as archive:
        for member in archive:
            for path in (member.name, os.path.join(os.path.dirname(member.name), member.linkname or "new")):
                assert os.path.normpath(path).split("/")[0] == "new"


def test_a_tasks_files_wait_on_disk_and_not_in_memory():
    task = write_task("t")
    for archive in (archives.pack_folders([task]), archives.pack_file(task / "task.toml")):
        with archive:
            assert os.fstat(archive.fileno()).st_dev == archives.cache_folder().stat().st_dev
