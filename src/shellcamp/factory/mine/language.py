"""Tell a repository that is not a Python project from the paths of its files."""

import posixpath
from collections import Counter
from collections.abc import Collection

from shellcamp.core.errors import InputError
from shellcamp.factory.mine.layout import SourceLayout
from shellcamp.factory.mine.records import ProjectOverrides

_SUFFIXES = {
    "Python": ".py",
    "C or C++": ".c .h .cc .cpp .cxx .hpp",
    "C#": ".cs",
    "Go": ".go",
    "Java": ".java",
    "JavaScript": ".js .jsx .mjs .cjs",
    "Kotlin": ".kt",
    "PHP": ".php",
    "Ruby": ".rb",
    "Rust": ".rs",
    "shell": ".sh .bash",
    "Swift": ".swift",
    "TypeScript": ".ts .tsx",
}
_LANGUAGES = {suffix: language for language, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}


def require_python(name: str, paths: Collection[str], overrides: ProjectOverrides) -> None:
    """Refuse the repository `name`, whose files have these paths, unless it is a Python project.

    A project in another language often has a script or two in Python. It counts only if it has Python tests.
    """
    suffixes = (posixpath.splitext(path)[1] for path in paths)
    counts = Counter(_LANGUAGES[suffix] for suffix in suffixes if suffix in _LANGUAGES)
    layout = SourceLayout(overrides.sources, overrides.tests)
    if counts["Python"] and (
        counts["Python"] == max(counts.values()) or any(map(layout.is_test_module, paths))
    ):
        return
    found = "it has no tests in Python" if counts["Python"] else "it has no .py file"
    if counts:
        found = f"its code is mostly {counts.most_common(1)[0][0]}, and {found}"
    raise InputError(
        f"{name} is not a Python project: {found}. "
        "Tasks can be made only from Python code whose tests run under pytest; give such a repository"
    )
