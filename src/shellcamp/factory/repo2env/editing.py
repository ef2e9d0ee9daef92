"""Put labels into a task.toml, and leave its other lines and all its comments as they are."""

import re
import stat
import tomllib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from shellcamp.core.errors import InputError
from shellcamp.core.files import read_text, write_atomic
from shellcamp.factory.repo2env.bundle import with_labels

# Strings are matched too, so that a # inside one is not taken for a comment.
_STRING_OR_COMMENT = re.compile(
    r"""\"{3}(?:\\.|[^\\])*?\"{3,5}|'{3}.*?'{3,5}|"(?:\\.|[^\\"])*"|'[^']*'|(#[^\n]*)""", re.S
)


def write_labels(
    file: Path, bundle_hash: str, evaluation: Mapping[str, Any], *, dry_run: bool = False
) -> None:
    """Set `bundle_hash` and `evaluation` in `[metadata.repo2env]`. The file keeps its mode and line ends."""
    from tomlkit.exceptions import TOMLKitError

    text, mode = read_text(file), stat.S_IMODE(file.stat().st_mode)
    labels = {"bundle_hash": bundle_hash, "evaluation": evaluation}
    try:
        edited = _edited(text, labels)
        # As text, a float that is NaN equals itself.
        wanted = with_labels(tomllib.loads(text, parse_float=str), labels)
        if tomllib.loads(edited, parse_float=str) != wanted:
            raise ValueError("other values would change")
    except (TOMLKitError, ValueError) as error:
        raise InputError(
            f"{file}: cannot be labelled as it is laid out ({error}); "
            "use the headers [metadata] and [metadata.repo2env], not inline or dotted keys"
        ) from error
    if not dry_run:
        write_atomic(file, edited.replace("\n", "\r\n") if b"\r\n" in file.read_bytes() else edited)
        file.chmod(mode)


def _edited(text: str, labels: Mapping[str, Any]) -> str:
    """Return the text with these labels. New tables go at the end, where they part no lines of the user's."""
    import tomlkit
    from tomlkit.items import InlineTable

    document: Any = tomlkit.parse(text)
    metadata = document.get("metadata", {})
    table = metadata.get("repo2env")
    appended: Mapping[str, Any] = {}
    if isinstance(metadata, InlineTable) or isinstance(table, InlineTable):  # No header may extend these.
        metadata.setdefault("repo2env", {})
        metadata["repo2env"].update(labels)
    elif table is None:
        appended = labels
    else:
        table["bundle_hash"] = labels["bundle_hash"]
        table.pop("evaluation", None)
        appended = {"evaluation": labels["evaluation"]}
    kept = document.as_string().rstrip()
    comments_of_old_label = _comments(text) - _comments(kept)
    new_tables = tomli_w.dumps({"metadata": {"repo2env": appended}}) if appended else ""
    return "\n".join([kept, "", *comments_of_old_label.elements(), new_tables]).strip("\n") + "\n"


def _comments(text: str) -> Counter[str]:
    return Counter(comment.rstrip() for comment in _STRING_OR_COMMENT.findall(text) if comment)
