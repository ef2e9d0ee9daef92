"""Parse bash scripts."""

import tree_sitter
import tree_sitter_bash

_BASH = tree_sitter.Language(tree_sitter_bash.language())


def parse_bash(script: bytes) -> tree_sitter.Node:
    """Return the root of the script's syntax tree. What is not valid bash becomes an error node in it."""
    return tree_sitter.Parser(_BASH).parse(script).root_node
