"""The parts of `tasks mine` and `tasks mutate` that need no sandbox."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shellcamp.core.errors import InputError
from shellcamp.factory.mine import interface, suite
from shellcamp.factory.mine.draft import explain_failures
from shellcamp.factory.mine.history import Repository, split_pull
from shellcamp.factory.mine.layout import SourceLayout
from shellcamp.factory.mine.message import describe_change
from shellcamp.factory.mine.mutations import mutants
from shellcamp.factory.mine.patch import Patch, minimize_patch
from shellcamp.factory.mine.project import read_project
from shellcamp.factory.mine.records import WORKSPACE, ProjectOverrides, PytestReport, Rejected, TreeFile
from shellcamp.factory.mine.syntax import definitions
from tests.support.repositories import commit, git

LAYOUT = SourceLayout(("pkg",))


def tree(texts):
    return {name: TreeFile(text.encode()) for name, text in texts.items()}


@pytest.fixture
def history():
    """On main: a first commit, a squashed pull request, a merged one, and a plain commit. One is open."""
    ids = {"first": commit("origin", "Start", {"a": "1"})}
    ids["squashed"] = commit("origin", "Add b (#7)", {"b": "1"})
    for number, name in ((8, "c"), (9, "d")):
        git("origin", "checkout", "-q", "--detach", ids["squashed"])
        ids[name] = commit("origin", f"Add {name}", {name: "1"})
        git("origin", "update-ref", f"refs/pull/{number}/head", "HEAD")
    git("origin", "checkout", "-q", "main")
    git("origin", "merge", "-q", "--no-ff", "-m", "Bring in c", ids["c"])
    ids["merged"] = git("origin", "rev-parse", "HEAD")
    ids["last"] = commit("origin", "Change a", {"a": "2"})
    return ids


def test_changes_are_chosen_by_count_range_or_pull_request(history, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_COUNT", "1")
    monkeypatch.setenv("GIT_CONFIG_KEY_0", f"url.{Path('origin').resolve().as_uri()}.insteadOf")
    monkeypatch.setenv("GIT_CONFIG_VALUE_0", "https://token@github.com/some/project")
    url, number = split_pull("https://token@github.com/some/project/pull/9/files")
    assert number == 9
    for repository in (Repository("origin"), Repository(url)):
        assert "token" not in repository.url
        assert [each.head for each in repository.changes("HEAD", 2)] == [history["last"], history["merged"]]
        ranged = repository.changes(f"{history['first']}..HEAD~1", None)
        assert [each.subject for each in ranged] == ["Bring in c", "Add b (#7)"]
        for number, head, base in ((7, "squashed", "first"), (8, "merged", "squashed"), (9, "d", "squashed")):
            change = repository.pull(number)
            assert (change.head, change.base) == (history[head], history[base])
        with pytest.raises(InputError, match="10"):
            repository.pull(10)
    newer = commit("origin", "Later", {"a": "3"})
    assert Repository(url).commit("HEAD") == newer


def test_bad_repositories_and_revisions_are_named(history):
    Path("plain").mkdir()
    Path("origin/inner").mkdir()
    wrong = {"none": "no such folder", "plain": "not a usable", "origin/inner": "top folder"}
    for source, words in (wrong | {Path("plain").resolve().as_uri(): "cannot be fetched"}).items():
        with pytest.raises(InputError, match=words):
            Repository(source)
    for span, words in {"--output=x": "has no commit", "HEAD..HEAD~1": "OLDER..NEWER"}.items():
        with pytest.raises(InputError, match=words):
            Repository("origin").changes(span, None)


def test_a_tree_holds_no_links_and_ignores_export_rules():
    Path("r").mkdir()
    Path("r/inside").symlink_to("my file")
    Path("r/outside").symlink_to("../elsewhere")
    head = commit("r", "Start", {"my file": "a\r\n", ".gitattributes": "my* export-ignore"})
    found = Repository("r").tree(head)
    assert found["inside"].data == found["my file"].data == b"a\r\n"
    assert "outside" not in found


@pytest.mark.parametrize(
    ("paths", "sources", "roots"),
    [
        ("src/pkg/a.py src/one.py tests/__init__.py setup.py", ("src/one.py", "src/pkg"), ["src"]),
        ("pkg/__init__.py tests/__init__.py examples/__init__.py run.py", ("pkg",), [""]),
        ("one.py test_one.py setup.py conftest.py", ("one.py",), [""]),
    ],
)
def test_the_source_is_found(paths, sources, roots):
    layout = SourceLayout.of(paths.split(), ProjectOverrides())
    assert (layout.sources, layout.roots) == (sources, roots)


def test_tests_inside_a_package_are_no_source():
    paths = ["pkg/testing.py", "pkg/tests/data.txt", "pkg/conftest.py", "pkg/a_test.py", "pkg2/a.py"]
    assert list(filter(LAYOUT.is_source, paths)) == ["pkg/testing.py"]


PYPROJECT = """\
[project]
name = "My_Pkg"
requires-python = ">=3.12"
dependencies = ["Left>=1"]
optional-dependencies = {fast = ["speed"], docs = ["sphinx"], test = ["my-pkg[fast]", "ruff"]}
[dependency-groups]
tests = [{include-group = "base"}]
base = ["mock", {include-group = "tests"}]
"""
POETRY = """\
[tool.poetry.dependencies]
python = "^3.9"
left = "^1.2"
zero = {version = "^0.3.1", extras = ["x"]}
maybe = {version = "1", optional = true}
[tool.poetry.group.test.dependencies]
mock = "*"
"""


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n")])
@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        ({"pyproject.toml": PYPROJECT}, "left>=1 mock pytest speed"),
        ({"pyproject.toml": POETRY}, "left==1.*,>=1.2 mock pytest zero[x]==0.3.*,>=0.3.1"),
        (
            {"setup.cfg": "[options]\ninstall_requires =\n left\n[options.extras_require]\nTest = mock\n"},
            "left mock pytest",
        ),
        (
            {"setup.py": "N = ['left']\nsetup(version=v(), install_requires=N, tests_require=['mock'])"},
            "left mock pytest",
        ),
        (
            {
                "requirements.txt": "left==1 --hash=sha256:0  # why\n-e .\n",
                "requirements/tests.in": "-r more.txt\n",
                "requirements/more.txt": "mock\n-r tests.in\n",
                "requirements/tests.txt": "mock==1\n",
            },
            "left==1 mock pytest",
        ),
    ],
)
def test_requirements_come_from_the_packaging_files(files, wanted, saved):
    project = read_project(
        tree({name: saved(text) for name, text in files.items()}), LAYOUT, ProjectOverrides()
    )
    assert project.requirements == tuple(wanted.split())


def test_overrides_win_over_the_packaging_files():
    overrides = ProjectOverrides(require=("LEFT==2",), without=("Mock",), extras=("docs",))
    project = read_project(tree({"pyproject.toml": PYPROJECT}), LAYOUT, overrides)
    assert project.requirements == ("LEFT==2", "pytest", "speed", "sphinx")
    assert (project.name, project.python) == ("my-pkg", "3.12")
    with pytest.raises(Rejected, match=r"pyproject\.toml cannot be read"):
        read_project(tree({"pyproject.toml": "[project"}), LAYOUT, overrides)


TESTS = """\
import os, sys
SIZE = 1

def helper():
    return SIZE

def test_plain():
    assert helper() and sys

class Base:
    def test_shared(self):
        pass

class TestChild(Base):
    def setUp(self):
        pass

    # About it.
    def test_own(self):
        assert os

class TestOther:
    def test_own(self):
        pass
"""


def test_a_module_is_cut_to_some_of_its_tests():
    files = tree({"t.py": TESTS})
    narrow = suite.with_only_tests(files, ["t.py::TestChild::test_shared[1]"])
    assert suite.tests_in(narrow, "t.py") == ["t.py::Base::test_shared", "t.py::TestChild::test_shared"]
    assert "About it" not in narrow["t.py"].text and "setUp" in narrow["t.py"].text
    left = suite.tests_in(suite.without_tests(files, ["t.py::TestChild::test_own"]), "t.py")
    assert set(suite.tests_in(files, "t.py")) - set(left) == {"t.py::TestChild::test_own"}
    shown = suite.excerpt(files, "t.py::test_plain")
    assert shown.startswith("import sys\n\nSIZE = 1") and "def helper" in shown and "class" not in shown


def test_a_test_changes_with_its_helpers_and_not_with_its_layout():
    after = TESTS.replace("SIZE = 1", "SIZE = 2").replace("assert os", "assert (os)  # Same.")
    assert suite.changed_tests(tree({"t.py": TESTS}), tree({"t.py": after}), "t.py") == ["t.py::test_plain"]


TEXT = st.lists(st.sampled_from(["a\n", "b\r\n", "END\n", "'\\\n", "é\f\n", "\n", "x"]), max_size=12).map(
    "".join
)
FILES = st.dictionaries(st.sampled_from(["a.txt", "d/it's.txt"]), TEXT.filter(bool))


@pytest.mark.heavy
@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(before=FILES, after=FILES)
def test_a_patch_applies_and_is_undone_exactly(before, after, tmp_path_factory):
    patch, folder = Patch(tree(before), tree(after)), tmp_path_factory.mktemp("workspace")
    assert patch.without_hunks(patch.hunks) == patch.before
    (folder / "d").mkdir()
    for name, text in before.items():
        (folder / name).write_bytes(text.encode())
    code = patch.script().split("\n", 2)[2].removesuffix("END\n").replace(WORKSPACE, str(folder))
    assert "END" not in code.splitlines()
    subprocess.run([sys.executable, "-S"], input=code.encode(), check=True)
    assert {str(f.relative_to(folder)): f.read_bytes().decode() for f in folder.rglob("*.txt")} == after


GAP = "\nA = 1\nB = 2\nC = 3\n"


async def test_a_patch_keeps_only_the_hunks_that_tests_need():
    def module(head, one, two, doc):
        return f'{head}{GAP}def one():\n    return {one}{GAP}def two():\n    """{doc}"""{GAP}X = {two}\n'

    async def failure(files):
        return None if "return 1" in files["m.py"].text else "test_one"

    before = tree({"m.py": module("", 0, 0, "Old.")})
    patch, witnesses = await minimize_patch(
        Patch(before, tree({"m.py": module("import os", 1, "os", "New.")})), failure
    )
    assert (patch.after["m.py"].text, witnesses) == (module("", 1, 0, "Old."), [])
    with pytest.raises(Rejected, match="uses os and lacks it"):
        await minimize_patch(
            Patch(before, tree({"m.py": module("import os", "1 or os", 0, "Old.")})), failure
        )


def test_the_interface_has_signatures_and_docstrings_but_no_bodies():
    old = 'def f(a):\n    """Known."""\n'
    new = (
        'def f(a, b=2):\n    """Known.\n\n    *b* is new.\n    """\n    raise ValueError("b must be even")\n'
        'class Box:\n    """Holds."""\n    def put(self, x: int):\n        self._item = x or "unchecked"\n'
        "    def _inner(self): pass\n"
        "def _hidden(): pass\ndef _called(): pass\n"
    )
    patch = Patch(tree({"pkg/a.py": old}), tree({"pkg/a.py": new}))
    text = "\n".join(interface.stubs(patch, {"_called"}))
    assert all(part in text for part in ("def f(a, b=2)", "*b* is new.", "def put(self, x: int)", "_called"))
    assert not any(part in text for part in ("Known", "raise", "_item", "_inner", "_hidden"))
    module, new_names = "from pkg.a import f, Box, _called", interface.new_names(patch, LAYOUT)
    assert list(interface.imports(module, new_names, "from pkg.a import f, Box")) == [
        "from pkg.a import _called"
    ]
    assert interface.private_state(patch, LAYOUT) == {"_item"}
    assert interface.compared_strings(patch, ["raises(match='must be even')"], "") == ["b must be even"]
    assert interface.compared_strings(patch, ["raises(match='must be even')"], "it must be even") == []


def test_a_message_loses_its_code_links_and_people():
    merge = "Merge pull request #3 from a/b\n"
    said = (
        "Mend tail (#3)\r\n\r\nUse `n = max(n, 0) + 1`.\r\nhttps://example.org/x\r\nCo-authored-by: A <a@b.c>"
    )
    before, after = tree({"CHANGES.md": "old\n"}), tree({"CHANGES.md": "- Tails work. {pr}`3`\nold\n"})
    code = ["n = max(n, 0) + 1"]
    assert describe_change([merge, said], before, before, code) == "Mend tail"
    # A changelog's entry takes the place of the subject.
    assert describe_change([merge, said], before, after, code) == "- Tails work."
    assert describe_change(["Use max\n\nTails were short."], before, after, code) == (
        "Tails were short.\n\n- Tails work."
    )


def test_an_unmet_need_is_named():
    results = {f"t.py::a[{n}]": {"outcome": "failed", "seen": "Torch not compiled with CUDA"} for n in (1, 2)}
    report = PytestReport(results=results, broken={"u.py": "No module named 'left'"}, status=1)
    package, gpu = explain_failures(report, ["t.py::a"])
    assert "a package: No module named 'left'" in package and gpu.startswith("2 ") and "a GPU" in gpu


CODE = """\
class Shelf:
    def take(self, n, strict=False):  # Kept.
        if n < 0 and not strict:
            raise ValueError(n)
        else:
            n += 1
        with self.lock:
            return sorted(max(n - self.gap, 1), key=abs) if n else (self.a or self.b)
        unreached = 1 + 2
LAST = 1
"""


def test_mutants_are_seeded_valid_and_on_covered_lines():
    def drawn(seed):
        return list(mutants(CODE, definitions(CODE)["Shelf.take"], range(1, 9), seed))

    found = drawn(0)
    assert found == drawn(0) != drawn(1) and set(found) == set(drawn(1))
    assert len({each.operator for each in found}) == 10
    for each in found:
        assert ast.dump(ast.parse(each.text)) != ast.dump(ast.parse(CODE))
        assert "strict=False):  # Kept.\n" in each.text and each.text.endswith("= 1 + 2\nLAST = 1\n")


def test_a_fixture_stays_and_a_class_can_lose_its_only_test():
    text = "\ufeffN = 1\n@pytest.fixture()\ndef test_data(): N\n"
    text += "class T:\n\tdef test_a(self, test_data): 1\nmain(T)\n"
    files = tree({"t.py": text})
    assert suite.tests_in(files, "t.py") == ["t.py::T::test_a"]
    assert suite.excerpt(files, "t.py::T::test_a").startswith("N = 1\n\n@pytest.fixture()")
    assert suite.without_tests(files, ["t.py::T::test_a"])["t.py"].text.endswith(
        "N\nclass T:\n\tpass\nmain(T)\n"
    )


def test_a_namespace_is_not_taken_for_the_package():
    layout = SourceLayout.of(["src/space/mine/__init__.py", "src/space/mine/sub/a.py"], ProjectOverrides())
    assert (layout.sources, layout.roots, layout.installed) == (("src/space/mine",), ["src"], ["space/mine"])
    assert layout.is_test_module("tests/test.py") and not layout.is_test_module("src/space/mine/testing.py")


def test_older_and_rarer_packaging_is_read():
    config = (
        "[options]\npython_requires = >=3.6.*\ninstall_requires = file: r.txt\n[tool:pytest]\naddopts=--cov"
    )
    project = read_project(tree({"setup.cfg": config, "r.txt": "left"}), LAYOUT, ProjectOverrides())
    assert (project.python, project.requirements) == ("3.11", ("left", "pytest", "pytest-cov"))
    assert (
        read_project(
            tree({"pyproject.toml": POETRY.replace("3.9", "3.12")}), LAYOUT, ProjectOverrides()
        ).python
        == "3.12"
    )
