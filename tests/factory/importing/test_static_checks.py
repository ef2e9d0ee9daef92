"""What the importer works out about a pair before it runs anything."""

import random
import re
from fnmatch import fnmatchcase

import pytest

from shellcamp.factory.importing.agreement import check_agreement
from shellcamp.factory.importing.fixture import Fixture
from shellcamp.factory.importing.placeholders import fill_placeholders, fill_variables, name_paths
from shellcamp.factory.importing.proof import Unfit
from shellcamp.factory.importing.samples import glob_match, regex_matches
from shellcamp.factory.importing.syntax import ParsedCommand
from shellcamp.factory.importing.wrong_commands import wrong_commands


def test_calls_are_found_behind_find_and_xargs():
    calls = ParsedCommand(r"find src -name '*.c' -exec grep -l -m2 x {} \; | xargs -n1 head -3").calls
    assert [call.program for call in calls] == ["find", "grep", "xargs", "head"]
    assert [operand.text for operand in calls[0].operands] == ["src"]
    assert [calls[0].values("-name"), calls[1].values("-m"), calls[3].values("-n")] == [["*.c"], ["2"], ["3"]]


def test_wrong_commands_change_one_thing_each():
    wrong = wrong_commands(ParsedCommand("sort -rn a.txt | head -n 3"), ["a.txt"])
    assert {" ".join(command.text.split()) for command in wrong} == {
        "cat a.txt",
        "ls a.txt",
        "sort -rn a.txt",
        "sort -n a.txt | head -n 3",
        "sort -r a.txt | head -n 3",
        "sort -rn | head -n 3",
        "sort -rn a.txt | head",
        "sort -rn a.txt | head -n 7",
    }


@pytest.mark.parametrize(
    ("request_text", "command", "detail"),
    [
        ("Save a listing to 'out.log'", "ls > files.txt", "out.log"),
        ("Write a greeting to a.txt", "echo hello > a.txt", "hello"),
        ("Show the end of each line of a.txt", "cut -c8- a.txt", "8"),
        ("Find the lines of a.txt with amber", "grep -i amber a.txt", "-i"),
        ("Add a title to a.txt", r"sed -i '1i\Minutes' a.txt", "Minutes"),
        ("Find the scripts", "find . -name '*.py'", "py"),
        ("Rename the pet in a.txt to dog", "sed -i s/cat/dog/ a.txt", "cat"),
        ("List the files with their sizes", r"find . -printf '%s %p\n'", r"%s %p\n"),
    ],
)
def test_a_request_must_agree_with_its_command(request_text, command, detail):
    with pytest.raises(Unfit) as unfit:
        check_agreement(request_text, ParsedCommand(command))
    assert unfit.value.detail == detail


def test_a_request_may_put_a_number_into_words():
    command = ParsedCommand("cut -d, -f3 a.csv")
    check_agreement("Print the third column of a.csv", command)
    with pytest.raises(Unfit):
        check_agreement("Print the fourth column of a.csv", command)


@pytest.mark.parametrize("seed", range(5))
def test_a_request_names_each_value_that_was_made_up(seed):
    rng = random.Random(seed)
    template = "grep {{[-m|--max-count]}} {{count}} {{pattern}} {{path/to/file}}"
    request, command = fill_placeholders("Stop after some matches", template, "grep", rng)
    program, option, *values = command.split()
    assert option in ("-m", "--max-count") and all(word in request for word in (program, *values))
    request, command = fill_variables("Delete $FILE", ParsedCommand('rm "$FILE"'), rng)
    assert command == f'rm "{request.removeprefix("Delete ")}"' and "$" not in command


def test_a_placeholder_with_a_brace_expansion_is_not_filled():
    with pytest.raises(Unfit, match="cannot be filled"):
        fill_placeholders("Create ten files", "touch {{path/to/file{1..10}}}", "touch", random.Random(0))


def test_a_path_that_the_request_leaves_out_is_added():
    rng = random.Random(0)
    assert name_paths("Sort 'file'", ["file"], [], rng) == "Sort 'file'"
    assert "the path file" in name_paths("Sort a file", ["file"], [], rng)
    assert "b.txt as the target" in name_paths("Copy a.txt", ["a.txt"], ["b.txt"], rng)


def test_samples_match_their_patterns():
    rng = random.Random(0)
    for _ in range(300):
        glob = "".join(rng.choices(["a", ".", "*", "?", "[0-9]", "[xy]", "[!a-z]"], k=4))
        assert fnmatchcase(glob_match(glob, "stem"), glob)
        pattern = "".join(rng.choices(["a", r"\.", ".*", r"\d", "[A-Z]{3}", "b+", "[^0-9]"], k=4))
        assert re.fullmatch(pattern, regex_matches(pattern)[0])


def test_any_text_gives_a_set_up_or_is_unfit():
    words = (
        "find tar cp sed grep xargs -exec -name -size +2k -mtime -f -n 3 {} ; | > $X ' \" é * [ / . ~ a.tgz"
    )
    rng = random.Random(0)
    for _ in range(400):
        command = ParsedCommand(" ".join(rng.choices(words.split(), k=rng.randint(1, 7))))
        try:
            check_agreement(command.text, command)
            fixture = Fixture(command, rng)
        except Unfit:
            continue
        assert ParsedCommand(fixture.script()).is_valid, command.text
        assert command.text not in [wrong.text for wrong in wrong_commands(command, fixture.inputs)]
