"""The sets `everyday@1` and `everyday@dev`. Their requests are held out, so the examples here are made up."""

import stat
from pathlib import Path

import pytest

from shellcamp import InputError, load_tasks
from shellcamp.tasks import everyday_check as check
from shellcamp.tasks.benchmarks import find_benchmark
from shellcamp.tasks.canaries import canary_of
from shellcamp.tasks.checkouts import checkout_of
from shellcamp.tasks.everyday import DATA, DEV_DATA, EverydayRequest, read_set
from tests.support.evaluation import evaluate, stored
from tests.support.everyday import TrivialCommand, requests_by_text

NAME = "everyday@1"
DEV = "everyday@dev"
DATA_FILES = {NAME: DATA, DEV: DEV_DATA}
COUNTS = {NAME: 100, DEV: 150}
AGENTS = [
    ("oracle", 1),
    ("nop", 0),
    ("tests.support.everyday:OtherSolution", 1),
    ("tests.support.everyday:Mistake", 0),
]
FILE = stat.S_IFREG | 0o644


def folder_of(tasks):
    """Link some tasks into a folder, and return that."""
    Path("everyday").mkdir()
    for task in tasks:
        Path("everyday", task.name).symlink_to(task.path)
    return "everyday"


def rules(**keys):
    return EverydayRequest(ask="Is it 7?", start="", solve="", other="", mistake="", **keys).model_dump()


@pytest.mark.parametrize("name", [NAME, DEV])
def test_it_loads_by_name_as_a_whole_benchmark_with_a_canary_and_nothing_to_build(name):
    tasks = load_tasks(name)
    assert len({task.instruction for task in tasks}) == COUNTS[name]
    assert checkout_of(tasks).differences(tasks) == []
    assert all(canary_of(task).guid and "canary" not in task.instruction for task in tasks)
    assert not any(task.refusal or task.container.dockerfile or task.limits.network for task in tasks)
    assert all(request.solve != request.other for request in read_set(DATA_FILES[name]).requests)


def test_the_sets_share_no_request_and_no_canary():
    assert len(requests_by_text()) == sum(COUNTS.values())
    assert len({canary_of(load_tasks(name)[0]).guid for name in (NAME, DEV)}) == 2


def test_an_edited_data_file_is_refused(monkeypatch):
    monkeypatch.setenv("SHELLCAMP_CACHE", "cache")
    Path(DATA.name).write_bytes(DATA.read_bytes() + b"\n")
    manifest = Path(f"{NAME}.toml")
    manifest.write_text(find_benchmark(NAME).manifest.read_text().replace("../", ""))
    with pytest.raises(InputError, match="SHA-256 is not the revision"):
        load_tasks(manifest)


@pytest.mark.parametrize(
    ("keys", "truth", "right", "wrong"),
    [
        (
            {"answer": "number"},
            "1250.5",
            ["1250.50", "It is $1,250.5.", "1250.5 x2.txt", "1250.5, not 7", "1250.5kg"],
            ["", "7", "1250", "-1250.5", "11250.5", "1250.5 or 3"],
        ),
        ({"answer": "number", "tolerance": 0.05}, "3.333", ["3.3", "3.33"], ["3", "3.4"]),
        (
            {"answer": "size"},
            "5000000",
            ["5000000", "4883 kB", "4.8M", "5 MB.", "4.77 MiB", "5 megabytes", "4883 then 12"],
            ["5 GB", "4.2M", "12 then 4883", "many"],
        ),
        (
            {"answer": "text", "refuse": "plum"},
            "red  fig\npear",
            ["Pear, red fig.", "./pear\n./red fig"],
            ["pear", "pears, red fig", "pear red fig plum", "pear red fig" + "\nx" * 20],
        ),
        ({"answer": "text", "expect": ["a", "b+"], "ordered": True}, "", ["a bb"], ["b a"]),
        ({"answer": "text"}, "", [], ["anything"]),
    ],
)
def test_an_answer_may_have_any_form_but_nothing_wrong_in_it(keys, truth, right, wrong):
    accepted = [answer for answer in right + wrong if not check.fault_in_answer(answer, truth, rules(**keys))]
    assert accepted == right


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({}, ""),
        ({"edited": (stat.S_IFREG | 0o600, b"new")}, ""),
        ({"edited.bak": (FILE, b"old\n"), "free-1": (FILE, b"")}, ""),
        ({"edited": (FILE, b"old\n")}, "'edited' is not as it should be"),
        ({"edited": (FILE | 0o111, b"new\n")}, "'edited' is not as it should be"),
        ({"kept": (FILE, b"kept")}, "'kept' should not have changed"),
        ({"kept": (FILE | 0o002, b"kept\n")}, "'kept' should not have changed"),
        ({"kept": None}, "'kept' is missing"),
        ({"kept.bak": (FILE, b"kept\n")}, "'kept.bak' should not be there"),
    ],
)
def test_files_must_be_as_the_solution_leaves_them(changes, fault):
    start = {"kept": (FILE, b"kept\n"), "edited": (FILE, b"old\n")}
    solved = start | {"edited": (FILE, b"new\n")}
    found = {path: file for path, file in (solved | changes).items() if file}
    assert check.fault_in_files(found, start, solved, ["free-*"]) == fault


@pytest.mark.heavy
@pytest.mark.parametrize(("agent", "reward"), AGENTS)
@pytest.mark.parametrize("is_whole", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [NAME, DEV])
def test_both_right_solutions_pass_and_neither_a_mistake_nor_doing_nothing(name, agent, reward, is_whole):
    count = COUNTS[name] if is_whole else 2
    evaluate(folder_of(load_tasks(name)[:count]), agent)
    rollouts = stored("out")
    assert len(rollouts) == count
    assert [rollout.key.task for rollout in rollouts if rollout.reward != reward or rollout.tampering] == []


@pytest.mark.heavy
@pytest.mark.slow
# In everyday@1, the answer to one request may by chance fit those about the machine, which adds a pass.
@pytest.mark.parametrize(("name", "command_floor", "constant_floor"), [(NAME, 2, 3), (DEV, 0, 2)])
def test_no_trivial_command_and_no_constant_answer_beats_the_floor(
    name, command_floor, constant_floor, monkeypatch
):
    """Neither changes a file, so only the tasks that end in an answer can pass."""
    folder = folder_of(task for task in load_tasks(name) if task.wants_answer)
    everyday = read_set(DATA_FILES[name])
    by_command = []
    for number, command in enumerate(everyday.trivial):
        monkeypatch.setattr(TrivialCommand, "command", command)
        by_command.append(evaluate(folder, "tests.support.everyday:TrivialCommand", f"out{number}").passed)

    evaluate(folder, "oracle")
    truths = {rollout.key.task: rollout.last_result.output.strip() for rollout in stored("out")}
    # A request that expects no pattern is judged by its script, which runs only in a sandbox.
    judged = [
        (truths[task], request.model_dump())
        for task, request in everyday.by_name().items()
        if request.answer and request.expect != []
    ]
    constants = [*truths.values(), *map(str, range(101)), "yes", "no"]
    by_constant = max(
        sum(not check.fault_in_answer(constant, truth, request) for truth, request in judged)
        for constant in constants
    )
    print(f"passed by each command: {by_command}; by the best constant: {by_constant}")
    assert max(by_command) == command_floor
    assert by_constant <= constant_floor
