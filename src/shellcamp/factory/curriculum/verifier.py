"""Write a terminal case's tests/test.sh, which accepts the expected workspace and no other."""

import hashlib
from pathlib import PurePosixPath

from shellcamp.factory.curriculum.case import (
    CustomChecked,
    EmptyFolder,
    Entry,
    Symlink,
    TerminalCase,
    WorkspaceFile,
    quote,
)

WORKDIR = "/app"
_SHOWN_CHARACTERS = 1500
"""For a file with the wrong content, the log has this much of the expected text and of the actual one."""
# The script uses mostly builtins, so it is quick and there are few programs for an agent to replace.
_PRELUDE = f"""#!/bin/bash
PATH=/usr/bin:/bin
verdict() {{ echo "$1" > /logs/verifier/reward.txt; exit; }}
fail() {{ echo "$1"; verdict 0; }}
declare -A known
regular() {{ known[$1]=1; [[ -f $1 && ! -L $1 ]] || fail "$1 is not a file"; }}
folder() {{ known[$1]=1; [[ -d $1 && ! -L $1 ]] || fail "$1 is not a directory"; }}
link() {{ known[$1]=1; [[ -L $1 && $1 -ef $2 ]] || fail "$1 is not a symbolic link to $2"; }}
checked() {{ known[$1]=all; [[ -e $1 && ! -L $1 ]] || fail "$1 is missing"; }}
mode() {{ [[ $(stat -c %a "$1") == "$2" ]] || fail "$1 does not have mode $2"; }}
bytes() {{ regular "$1"; [[ $(sha256sum < "$1") == "$2  -" ]] || fail "$1 has changed"; }}
show() {{
  local shown=${{2%$'\\n'}}
  shown=${{shown:0:{_SHOWN_CHARACTERS}}}
  echo "$1| ${{shown//$'\\n'/$'\\n'$1| }}"
}}
text() {{
  local found
  regular "$1"
  # read succeeds only at a NUL byte or at the limit. The last newline is optional.
  IFS= read -r -d '' -n 100000 found < "$1" && fail "$1 is not the expected text"
  [[ $found == "$2" || $found$'\\n' == "$2" ]] && return
  show expected "$2"
  show actual "$found"
  fail "$1 has the wrong content"
}}
nothing_else() {{
  local path
  for path in "$1"*; do
    [[ ${{known[$path]}} ]] || fail "$path should not be there"
    [[ ${{known[$path]}} == all || -L $path ]] || nothing_else "$path/"
  done
}}
shopt -s dotglob nullglob
cd {WORKDIR} || fail "{WORKDIR} is gone"
"""


def verifier_script(case: TerminalCase) -> str:
    """Return a bash script that checks each expected path, refuses all others, and runs the case's checks."""
    final = {**case.files, **case.changes}
    expected = {path: entry for path, entry in final.items() if entry is not None}
    folders: set[str] = set()
    for path in expected:
        folders.update(str(parent) for parent in PurePosixPath(path).parents)
    folders.discard(".")
    steps = [f"folder {folder}" for folder in sorted(folders)]
    # The paths that should have changed come first: they usually fail, and their messages say most.
    changed = [path for path in expected if path in case.changes]
    unchanged = [path for path in expected if path not in case.changes]
    for path in [*changed, *unchanged]:
        steps += _expect(path, expected[path])
    steps.append("nothing_else ''")
    for check in case.checks:
        message = quote(f"does not hold: {check}")
        steps.append(f"{{ {check}; }} || fail {message}")
    return _PRELUDE + "\n".join([*steps, "verdict 1\n"])


def _expect(path: str, entry: Entry) -> list[str]:
    """Return the calls of the prelude's functions that check one path."""
    match entry:
        case EmptyFolder():
            return [f"folder {path}"]
        case CustomChecked():
            return [f"checked {path}"]
        case Symlink(target):
            return [f"link {path} {target}"]
        case WorkspaceFile(content, mode):
            if isinstance(content, bytes):
                steps = [f"bytes {path} {hashlib.sha256(content).hexdigest()}"]
            else:
                steps = _expect(path, content)
            return steps if mode is None else [*steps, f"mode {path} {mode:o}"]
        case _:
            return [f"text {path} {quote(entry)}"]
