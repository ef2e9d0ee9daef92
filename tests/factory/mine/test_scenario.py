"""How a failing test is retold in a mined task's instruction."""

import ast

import pytest

from shellcamp.core.errors import InputError
from shellcamp.factory.mine.behaviour import observed, wanted
from shellcamp.factory.mine.language import require_python
from shellcamp.factory.mine.records import ProjectOverrides, PytestResult, TreeFile
from shellcamp.factory.mine.scenario import Scenario, helper_files

PATH = "tests/test_a.py"
FIXTURE = "import pytest\n\n@pytest.fixture\ndef shop():\n" + "    fill()\n" * 70


def tree(text):
    return {PATH: TreeFile(text.encode())}


def failed(seen, at=""):
    return PytestResult(outcome="failed", seen=seen, at=at)


def retold(module, name, cases=None, before="", solution=()):
    scenario = Scenario(tree(module), tree(before), f"{PATH}::{name}")
    return scenario.text(cases or {"": failed("KeyError: 1")}, solution)


@pytest.mark.parametrize(
    ("check", "sentence"),
    [
        ("assert 3 == f(1)", "`f(1)` should equal `3`."),
        ("assert f() is not None, 'why'", "`f()` should not be `None`."),
        ("assert 'a' not in out", "`out` should not contain `'a'`."),
        ("assert 1 < x < 3", "`1 < x < 3` should be true."),
        ("assert f('`')", "`` f('`') `` should be true."),
        ("self.assertEqual(a or b, [1], 'why')", "`a or b` should equal `[1]`."),
        ("self.assertFalse(a and b)", "`a and b` should be false."),
        ("with self.assertRaises(KeyError): del d[1]", "`del d[1]` should raise `KeyError`."),
        ("self.assertAlmostEqual(a, 1)", None),
        ("self.assertEqual(*pair)", None),
        ("with pytest.raises(KeyError) as caught: f()", None),
        ("with pytest.raises(KeyError, check=g): f()", None),
        ("with pytest.warns(UserWarning): f()", None),
        (f"assert f() == {list(range(100))}", None),
    ],
)
def test_a_check_becomes_a_sentence_only_if_nothing_is_lost(check, sentence):
    assert wanted(ast.parse(check).body[0]) == sentence


@pytest.mark.parametrize(
    ("check", "seen", "sentence"),
    [
        ("assert f(1) == 3", "AssertionError: assert 2 == 3\n +  where 2 = f(1)", "`f(1)` is `2`."),
        ("assert 3 == f(1)", "AssertionError: assert 3 == 2", "`f(1)` is `2`."),
        ("assert 'a' in out", "AssertionError: assert 'a' in 'b == c'", "`out` is `'b == c'`."),
        ("self.assertEqual(f(), [1])", "AssertionError: Lists differ: [] != [1]", "`f()` is `[]`."),
        ("assert not f.closed", "AssertionError: assert not True", "`f.closed` is `True`."),
        ("assert f(1)", "AssertionError: assert None", "`f(1)` is `None`."),
        ("assert f() == 3", "TypeError: no", "`f()` raises `TypeError: no`."),
        (
            "with pytest.raises(OSError): f()",
            "Failed: DID NOT RAISE <class 'OSError'>",
            "`f()` raises nothing.",
        ),
        (
            "assert a == b",
            "AssertionError: assert 'x...y' == 'x...z'\n  - z\n  ? ^\n  + y",
            "`a == b` fails with:\n\n```\nAssertionError: assert 'x...y' == 'x...z'\n  - z\n  + y\n```",
        ),
    ],
)
def test_what_happens_now(check, seen, sentence):
    assert observed(ast.parse(check).body[0], failed(seen)) == sentence


def test_a_test_is_retold_with_its_steps_and_only_the_cases_that_are_shown():
    module = (
        "import os\nimport pytest\nfrom shop import Cart\n\n"
        "@pytest.mark.skipif(os.name == 'nt', reason='slow')\n"
        "@pytest.mark.parametrize('count', [2, 777])\n"
        "def test_empty_cart(count, tmp_path):\n"
        '    """A cart can be emptied.\n    It runs self.items = self.items[:0] for that.\n    """\n'
        "    cart = Cart(os.fspath(tmp_path), count)\n"
        "    assert cart.size == count\n"
        "    cart.clear()  # Twice is fine.\n"
        "    assert cart.size == 0\n"
        "    assert not cart\n"
    )
    cases = {"count=2": failed("AssertionError: assert 2 == 0", "assert cart.size == 0")}
    assert retold(module, "test_empty_cart", cases, solution=["self.items = self.items[:0]"]) == (
        "### Empty cart\n\nA cart can be emptied.\n\nThis uses the fixture `tmp_path`.\n\n"
        "```python\nfrom shop import Cart\n\ncart = Cart(os.fspath(tmp_path), count)\n"
        "assert cart.size == count\ncart.clear()  # Twice is fine.\n```\n\n"
        "**Now**, with `count=2`: `cart.size` is `2`.\n\n"
        "**Wanted:**\n\n- `cart.size` should equal `0`.\n- `cart` should be false."
    )
    assert "[2, 777]" in retold(module, "test_empty_cart")


def test_a_check_within_a_block_is_worded_too_and_a_docstring_keeps_its_reasons_to_itself():
    module = (
        'def test_a():\n    """It closes.\n\n    The flag was never set.\n    """\n'
        "    with f() as file:\n        assert file.closed\n"
    )
    text = retold(module, "test_a", {"": failed("AssertionError: assert False", "assert file.closed")})
    assert text.endswith("**Now:** `file.closed` is `False`.\n\n**Wanted:** `file.closed` should be true.")
    assert "It closes." in text and "flag" not in text


def test_a_long_fixture_is_left_in_the_workspace_or_put_there():
    module = FIXTURE + "\ndef test_a(shop):\n    assert shop.a\n\ndef test_hidden(shop):\n    assert shop.b\n"
    for before, place in ((FIXTURE, PATH), ("", "tests/example_test_a_helpers.py")):
        text = retold(module, "test_a", before=before)
        assert "fill()" not in text and f"Its helpers are in `{place}`." in text
        files = helper_files(tree(module), tree(before), [f"{PATH}::test_a"])
        assert files == ({} if before else {place: FIXTURE})


def test_a_class_is_shown_only_for_what_it_sets_up():
    test = (
        "    def test_a(self):\n        self.assertTrue(self.a)\n    def test_hidden(self):\n        pass\n"
    )
    head = "import unittest\n\nclass CartTests(unittest.TestCase):\n"
    assert "class " not in (text := retold(head + test, "CartTests::test_a")) and "### Cart: a" in text
    text = retold(head + "    def setUp(self):\n        self.a = 1\n" + test, "CartTests::test_a")
    assert "self.a = 1" in text and "def test" not in text


def test_a_string_of_several_lines_keeps_its_value():
    text = retold('def test_a():\n    a = """x\n    y"""\n    f(a)\n', "test_a")
    assert r"a = 'x\n    y'" in text and "should run to its end without an error" in text


def test_a_python_project_may_have_more_files_in_another_language():
    paths = ["a.c", "b.c", "c.c", "pkg/__init__.py", "tests/test_a.py"]
    require_python("r", paths, ProjectOverrides())
    with pytest.raises(InputError, match="mostly C or C"):
        require_python("r", paths[:-1], ProjectOverrides())
