#!/usr/bin/env python3
"""Rewrite the reference at the end of docs/recipes.md from the fields of the recipe."""

import ast
import inspect
import json
import os
import re
from functools import cache
from itertools import pairwise
from pathlib import Path
from unittest import mock

from shellcamp.recipe import Recipe
from shellcamp.recipe.keys import Setting, all_keys, find_setting, has_named_tables, is_by_name
from shellcamp.recipe.section import Milestone, OnlyWith

DOCS = Path(__file__).parents[1] / "docs"
PAGE = DOCS / "recipes.md"
START = "<!-- scripts/recipe_reference.py writes the rest of this page. -->"
_HEADER = "| Key | Default | May change on resume | Meaning |\n|---|---|---|---|\n"


@cache
def _docstrings(table: type) -> dict[str, str]:
    """Return the docstring below each field in the body of a class."""
    (definition,) = ast.parse(inspect.getsource(table)).body
    found = {}
    for statement, following in pairwise(definition.body):
        match statement, following:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                found[name] = " ".join(text.split())
    return found


def description(table: type, name: str) -> str:
    """Return a field's docstring, or "". A field that is declared again keeps that of its base class."""
    for base in table.__mro__:
        if name in getattr(base, "model_fields", ()) and name in _docstrings(base):
            return _docstrings(base)[name]
    return ""


def _link(found: re.Match[str]) -> str:
    """Turn a path such as docs/models.md#thinking into a link whose text is the heading there."""
    page, anchor = found[1], found[2] or ""
    headings = re.findall(r"^#+ (.*)", (DOCS / page).read_text(), re.MULTILINE)
    by_anchor = {"#" + re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-"): text for text in headings}
    return f"[{by_anchor[anchor] if anchor else headings[0]}]({page}{anchor})"


def _meaning(table: type, name: str) -> str:
    text = re.sub(r"docs/([\w-]+\.md)(#[\w-]+)?", _link, description(table, name))
    for mark in table.model_fields[name].metadata:
        if isinstance(mark, OnlyWith):
            text += f" It needs {mark.need}."
    return text


def _default(setting: Setting) -> str:
    if setting.fields[-1].is_required():
        return "required"
    with mock.patch.dict(os.environ, clear=True):  # Some defaults follow this machine's variables.
        value = setting.default
    if value in (None, "", []):
        return ""
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, str):
        return f"`{value}`"
    return f"`{json.dumps(value)}`" if isinstance(value, list) else json.dumps(value)


def _may_change(setting: Setting) -> str:
    mark = setting.may_change
    if mark.until is None:
        return mark.proviso or "yes"
    return "no" if mark.until is Milestone.FIRST_RESULT else f"until {mark.until.value}"


def page() -> str:
    """Return the whole page: its prose as it is, and then a table for each of the recipe's tables."""
    text = f"{PAGE.read_text().partition(START)[0]}{START}\n\n{_HEADER}"
    for key, table, name in all_keys():
        setting, field = find_setting(key), table.model_fields[name]
        if table is Recipe and setting.is_table:
            text += f"\n### `[{key}]`\n\n{_meaning(table, name)}\n\n{_HEADER}"
            continue
        if is_by_name(field) and has_named_tables(field):
            key += ".KIND" if name == "kinds" else ".NAME"
        text += f"| `{key}` | {_default(setting)} | {_may_change(setting)} | {_meaning(table, name)} |\n"
    return text


if __name__ == "__main__":
    PAGE.write_text(page())
