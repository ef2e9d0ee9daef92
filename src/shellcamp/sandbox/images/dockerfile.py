"""Find the images that a Dockerfile names. Building it is the builder's job."""

import json
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

_HEREDOC = re.compile(r"""(?<!\S)\d*<<-?(["']?)(\w+)\1(?=[\s>|;&]|$)""")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?-([^}]*))?\})")
_GAP = r"(?:\s|\\\n)+"
_FROM = re.compile(rf"\s*FROM{_GAP}(?:--\S+{_GAP})*([^\s\\]+)(?:{_GAP}AS{_GAP}(\S+))?", re.I)
_FLAGS = re.compile(rf"\s*(?:COPY|RUN)(?:{_GAP}--\S+)+", re.I)


def _instructions(text: str) -> Iterator[str]:
    """Each with its continued lines and here-documents. Joined, they are the text again."""
    lines, index = text.splitlines(keepends=True), 0
    while index < len(lines):
        start, going = index, False
        while index < len(lines):
            line, index = lines[index].strip(), index + 1
            if line and not line.startswith("#"):
                going = line.endswith("\\")
            if not going:
                break
        head = "".join(lines[start:index])
        if re.match(r"\s*(RUN|COPY|ADD)\s", head, re.I):
            for _, word in _HEREDOC.findall(head):
                ends = (number + 1 for number in range(index, len(lines)) if lines[number].strip() == word)
                index = next(ends, index)
        yield "".join(lines[start:index])


def replace_images(
    text: str,
    replace: Callable[[str], str],
    arguments: Mapping[str, str] | None = None,
    first_lines: Callable[[str], Sequence[str]] = lambda name: (),
) -> str:
    """Swap each image's name. `first_lines` gives the instructions to add after a FROM of that image."""
    values: dict[str, str] = {}
    stages, parts = {"scratch"}, []

    def expand(word: str) -> str:
        return _VARIABLE.sub(lambda hit: values.get(hit[1] or hit[2]) or hit[3] or "", word).strip("\"'")

    def swap(word: str) -> str:
        name = expand(word)
        return word if name.lower() in stages or name.isdigit() else replace(name)

    for part in _instructions(text):
        if re.match(r"\s*ARG\s", part, re.I):
            for name, _, default in (word.partition("=") for word in part.split()[1:]):
                values.setdefault(name, (arguments or {}).get(name, expand(default)))
        elif hit := _FROM.match(part):
            part = part[: hit.start(1)] + swap(hit[1]) + part[hit.end(1) :]
            if expand(hit[1]).lower() not in stages and (lines := first_lines(expand(hit[1]))):
                part = "\n".join([part.rstrip(), *lines, ""])
            stages.add((hit[2] or "scratch").lower())
        elif hit := _FLAGS.match(part):
            part = (
                re.sub(r"(?<=[-,=]from=)[^\s,]+", lambda source: swap(source[0]), hit[0]) + part[hit.end() :]
            )
        parts.append(part)
    return "".join(parts)


def without_early_volumes(text: str) -> str:
    """Leave out each VOLUME that a RUN follows. Older builders silently drop what that RUN writes there."""
    parts = list(_instructions(text))
    last_run = max(
        (index for index, part in enumerate(parts) if re.match(r"\s*RUN\s", part, re.I)), default=0
    )
    early = [part for part in parts[:last_run] if not re.match(r"\s*VOLUME\s", part, re.I)]
    return "".join(early + parts[last_run:])


def images_in(text: str) -> list[str]:
    names: dict[str, str] = {}
    replace_images(text, lambda name: names.setdefault(name, name))
    return list(names)


def last_argument(text: str, instruction: str) -> list[str]:
    """Return the words that the last stage's CMD or ENTRYPOINT runs, or none if it sets none."""
    argument = ""
    for part in _instructions(text):
        name, _, rest = " ".join(part.replace("\\\n", "").split(None, 1)).partition(" ")
        if name.upper() == "FROM":
            argument = ""
        elif name.upper() == instruction:
            argument = rest.strip()
    with suppress(ValueError):
        if isinstance(words := json.loads(argument), list):
            return [str(word) for word in words]
    return ["/bin/sh", "-c", argument] if argument else []


def without_heredocs(text: str) -> str:
    """Hand each here-document to the shell, for a builder that does not know them.

    That covers RUN, and a COPY of one here-document to a file. The builder refuses other forms.
    """
    parts = []
    for part in _instructions(text):
        instruction, _, script = part.strip().partition(" ")
        head, _, body = script.strip().partition("\n")
        opening = _HEREDOC.match(head)
        if not (body and _HEREDOC.search(script)) or head.startswith("--"):
            script = ""
        elif instruction.upper() == "COPY" and opening:
            target = head[opening.end() :].strip()
            script = f"mkdir -p {posixpath.dirname(target) or '.'} && cat > {target} {opening[0]}\n{body}"
        elif instruction.upper() != "RUN":
            script = ""
        elif opening and opening[0] == head:  # The document is the script itself.
            script = "" if body.startswith("#!") else body.rpartition("\n")[0]
        parts.append(f"RUN {json.dumps(['/bin/sh', '-c', script])}\n" if script else part)
    return "".join(parts)
