"""Fatal lines, the causes of errors, and which logs show a failed download."""

import random

import pytest

from shellcamp.core.logs import fatal_line, shorten_log
from shellcamp.environments.terminal.downloads import blocking_downloads
from shellcamp.evals.causes import error_causes
from shellcamp.store.index import Row

NOISE = "".join(f"Get:{n} http://mirror.example stable/main libgpg-error{n} [{n} kB]\n" for n in range(200))
MISSING = "/tests/test.sh: line 19: uvx: command not found"
LOCKED = "E: Could not get lock /var/lib/dpkg/lock. It is held by process {} (dpkg)"


@pytest.mark.parametrize(
    ("before", "fatal", "after"),
    [
        (NOISE, "E: Unable to locate package curl", MISSING),
        ("E: harmless", "curl: (22) The requested URL returned error: 503", MISSING),
        ('Traceback:\n  File "x.py", line 1', "ModuleNotFoundError: No module named 'yaml'", NOISE),
        ("", "ERROR: No matching distribution found for x", 'Error: building at STEP "RUN pip install x"'),
        ("", "#7 1.25 E: Unable to locate package x", "ERROR: failed to solve: process did not complete"),
        (NOISE, MISSING, "done"),
        (NOISE, "", NOISE),
    ],
)
def test_the_fatal_line_is_found(before, fatal, after):
    assert fatal_line(f"{before}\n{fatal}\n{after}") == fatal


@pytest.mark.parametrize("seed", range(20))
def test_shortening_twice_keeps_the_fatal_line_wherever_it_stands(seed):
    rng, lines = random.Random(seed), NOISE.splitlines()
    lines.insert(rng.randint(0, len(lines)), "E: Unable to locate package curl")
    short = shorten_log(shorten_log("\n".join([*lines, MISSING]), 4000), rng.randint(100, 2000))
    assert fatal_line(short) == "E: Unable to locate package curl" and len(short) < 2100


def test_errors_are_grouped_by_cause_and_show_the_fatal_line():
    silent = "tests/test.sh wrote no reward"
    errors = {
        "a": f"{silent}; its output:\n{NOISE}{LOCKED.format(12)}\n{MISSING}",
        "b": f"{silent}; its output:\n{LOCKED.format(345)}\n{NOISE}",
        "c": f"{silent}; its output:\n{NOISE}E: Unable to locate package curl",
        "d": f"the verifier could not fetch its tools (apt): {NOISE}E: Unable to locate package curl",
        "e": "cannot build e: exit 1: Get:1 x | E: Unable to locate package x | Error: building at STEP 2",
        "f": "cannot build f: exit 1: Get:2 y | E: Unable to locate package x | Error: building at STEP 3",
        "g": "HTTP 429",
        "h": "HTTP 500",
    }
    rows = [Row(task, 0, None, "error", error, "verifier") for task, error in errors.items()]
    causes = error_causes([*rows, Row("scored", 0, 0.0, "submitted", None, None)])
    assert [(cause.tasks, cause.cause) for cause in causes] == [
        (("a", "b"), f"{silent}: {LOCKED.format(12)}"),
        (("e", "f"), "cannot build e: exit 1: E: Unable to locate package x"),
        (("c",), f"{silent}: E: Unable to locate package curl"),
        (("d",), "the verifier could not fetch its tools (apt): E: Unable to locate package curl"),
        (("g",), "HTTP 429"),
        (("h",), "HTTP 500"),
    ]


@pytest.mark.parametrize(
    ("log", "tools"),
    [
        ("curl: (22) The requested URL returned error: 503\nbash: bats: command not found", {"curl"}),
        ("curl: (22) The requested URL returned error: 503\ntest.sh: 3: bats: not found", {"curl"}),
        ("curl: (22) The requested URL returned error: 503", set()),
        ("curl: (77) error setting certificate file: /etc/ssl/certs/ca-certificates.crt", set()),
        ("2030-01-01 10:00:00 ERROR 503: Service Unavailable.\nbats: command not found", {"wget"}),
        (
            "Connecting to tools.example (tools.example)|192.0.2.1|:443... failed: Connection refused.",
            {"wget"},
        ),
        ("Connecting to localhost (localhost)|127.0.0.1|:80... failed: Connection refused.", set()),
        ("ERROR: HTTP error 503 while getting https://index.example/x.whl", {"pip"}),
        ("npm error code E503", {"npm"}),
        (f"{LOCKED.format(1)}\n{MISSING}", {"uv's installer"}),
        ("/tests/test.sh: line 3: the-agents-tool: command not found", set()),
        ("E: Failed to fetch x\n=== test session starts ===\nFatal Python error: Segmentation fault", set()),
    ],
)
def test_which_downloads_kept_the_tests_from_running(log, tools):
    assert blocking_downloads(log) == tools
