"""The rules of docs/architecture.md that no linter checks."""

import ast
import re
from collections import defaultdict

import pytest

from shellcamp.agents.table import AGENTS
from shellcamp.environments.kind import all_kinds
from tests.support.files import ROOT

SOURCE = ROOT / "src/shellcamp"


@pytest.fixture(scope="module")
def modules():
    return {str(file.relative_to(SOURCE)): ast.parse(file.read_bytes()) for file in SOURCE.rglob("*.py")}


def comparisons(module, subject, names):
    """Yield the line of each comparison of something that matches `subject` with one of `names`."""
    for node in ast.walk(module):
        if isinstance(node, ast.Compare) and re.search(subject, ast.unparse(node.left)):
            constants = {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
            if constants.intersection(names):
                yield node.lineno


def test_only_environments_test_the_kind_of_a_task(modules):
    found = [
        (path, line)
        for path, module in modules.items()
        if not path.startswith("environments/")
        for line in comparisons(module, r"\.kind$", all_kinds())
    ]
    assert found == []


def test_only_agents_compare_the_name_of_an_agent(modules):
    found = [
        (path, line)
        for path, module in modules.items()
        if not path.startswith("agents/")
        for line in comparisons(module, r"(agent|settings).*name", AGENTS)
    ]
    assert found == []


def test_no_two_classes_share_a_name(modules):
    places = defaultdict(list)
    for path, module in modules.items():
        for node in module.body:
            if isinstance(node, ast.ClassDef):
                places[node.name].append(path)
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def test_the_architecture_names_only_files_that_exist():
    page = (ROOT / "docs/architecture.md").read_text()
    paths = set(re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", page))
    assert len(paths) > 50
    missing = [
        path for path in paths if not any((top / path).exists() for top in (SOURCE, ROOT, ROOT / "tests"))
    ]
    assert missing == []


def test_no_auto_class_of_transformers_is_left_to_ask_about_remote_code(modules):
    found = [
        (path, node.lineno)
        for path, module in modules.items()
        for node in ast.walk(module)
        if isinstance(node, ast.Call)
        and re.search(r"\bAuto\w+\.from_(pretrained|config)$", ast.unparse(node.func))
        and "trust_remote_code" not in [keyword.arg for keyword in node.keywords]
    ]
    assert found == []
