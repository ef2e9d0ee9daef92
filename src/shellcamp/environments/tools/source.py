"""Can an agent's arguments be anything but data to a tools.py?

This reads the words alone, and errs towards yes. It need not outwit the author, who writes `verify` too.
"""

import re

_MODULES = (
    r"(?:__future__|general_agent\.tools|pydantic|typing|datetime|math|random|collections|itertools"
    r"|hashlib|json|re|enum|uuid)"
)
_PLAIN_IMPORT = re.compile(
    rf"\s*(?:from {_MODULES} import [\w\s,(]*\)?|import {_MODULES}(?: as \w+)?)\s*(?:#.*)?"
)
_CALLED = ("open", "compile", "vars", "globals", "locals", "help", "input")
_NAMED = (
    *("eval", "exec", "getattr", "setattr", "delattr", "breakpoint"),
    *("ImportString", "create_model", "parse_raw", "parse_file", "get_type_hints", "ForwardRef"),
)
_REACHING = re.compile(rf"\b(?:(?:{'|'.join(_CALLED)})\s*\(|(?:{'|'.join(_NAMED)})\b|__(?!future__)\w+__)")


def takes_only_data(source: str) -> bool:
    """It imports nothing that reaches files or programs, runs no text, and looks up no name."""
    imports = (line for line in source.splitlines() if "import" in line and re.search(r"\bimport\b", line))
    return all(map(_PLAIN_IMPORT.fullmatch, imports)) and not _REACHING.search(source)
