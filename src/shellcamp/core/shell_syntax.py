"""Parse bash scripts. The parser is imported at first use, since most commands do without it."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import tree_sitter


def parse_bash(script: bytes) -> tree_sitter.Node:
    """Return the root of the script's syntax tree. What is not valid bash becomes an error node in it."""
    import tree_sitter

    return tree_sitter.Parser(_language()).parse(script).root_node


@cache
def _language() -> tree_sitter.Language:
    """Load bash's grammar, once."""
    import tree_sitter
    import tree_sitter_bash

    return tree_sitter.Language(tree_sitter_bash.language())
