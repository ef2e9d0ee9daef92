"""Reading outside data, and recognising paraphrases. The rows were written for these tests."""

from pathlib import Path

import pytest

from shellcamp import InputError, load_tasks
from shellcamp.tasks.held_out import HeldOutIndex
from shellcamp.tasks.paraphrases import IMPORTED
from shellcamp.tasks.raw_sets import is_raw_set, read_raw_set
from tests.support.benchmarks import NAME, pin
from tests.support.files import write_files
from tests.support.tasks import write_task


def pairs(source):
    return [(row.request, row.command) for row in read_raw_set(source).readable]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", b'request,command\n"Say ""caf\xc3\xa9""",echo caf\xc3\xa9; true\n'),
        (
            "a.csv",
            '\ufeffMine\r\n\r\nCmd;NL\r\n"echo café; true";"Say ""café"""\r\n'.encode(),
        ),
        (
            "a.jsonl",
            b'{"nl": "No command"}\n{"nl": "Say \\"caf\\u00e9\\"", "bash": "echo caf\\u00e9; true"}\n',
        ),
    ],
)
def test_a_file_of_pairs_reads_the_same_however_it_was_saved(name, content):
    Path(name).write_bytes(content)
    assert is_raw_set(name)
    assert pairs(name) == [('Say "café"', "echo café; true")]


def test_a_file_with_answers_holds_questions():
    Path("a.csv").write_text("question,command,answer\nHow many?,ls,3\n")
    assert not is_raw_set("a.csv")


@pytest.mark.parametrize(
    ("content", "message"),
    [("what,how\nList,ls\n", "name two columns"), ("request,command\nList,\n", "lacks a text")],
)
def test_a_file_without_pairs_is_refused(content, message):
    Path("a.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        read_raw_set("a.csv")


def test_a_named_set_is_fetched_with_its_credit(chores_benchmark):
    write_files("a repo/pairs", {"all.nl": "List\nCount\n", "all.cm": "ls\nwc a\n"})
    pin(path="pairs", raw="nl2bash", tasks=2, credit="its authors", licence="MIT")
    assert pairs(NAME) == [("List", "ls"), ("Count", "wc a")]
    assert read_raw_set(NAME).credit == {"credit": "its authors", "licence": "MIT"}
    with pytest.raises(InputError, match="tasks import"):
        load_tasks(NAME)

    write_files("a repo/pages", {"common/wc.md": "# wc\n\n- Count [l]ines:\n\n`wc -l {{path/to/file}}`\n"})
    pin(path="pages", raw="tldr", tasks=1)
    assert pairs(NAME) == [("Count lines", "wc -l {{path/to/file}}")]
    pin(path="pages", raw="tldr", tasks=2)
    with pytest.raises(InputError, match="holds 1 rows"):
        read_raw_set(NAME)


@pytest.mark.parametrize(
    ("request_text", "command", "is_imported", "is_copy"),
    [
        ("Erase every blank directory", "rmdir */", True, True),
        ("Tidy up", "find '/srv' -type d -empty -delete", True, True),
        ("Count the empty folders", "find . -type d -empty | wc -l", True, False),
        ("Erase every blank directory", "rmdir */", False, False),
    ],
)
def test_an_imported_paraphrase_is_a_near_copy(request_text, command, is_imported, is_copy):
    write_task("held", instruction="Please delete the empty folders.", solve="find . -type d -empty -delete")
    config = {"metadata": {IMPORTED: request_text}} if is_imported else None
    write_task("trained", instruction=request_text, solve=command, config=config)
    match = HeldOutIndex(load_tasks("held"), ()).original_of(load_tasks("trained")[0])
    assert bool(match) == is_copy
