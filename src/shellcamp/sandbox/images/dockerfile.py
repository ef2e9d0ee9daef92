"""Read and rewrite a Dockerfile's instructions. Building it is the builder's job.

This is no full parser. It splits the text into instructions, and leaves alone whatever it does not know.
"""

import functools
import json
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

_HEREDOC = re.compile(r"""(?<!\S)\d*<<-?(?P<quote>["']?)(?P<delimiter>\w+)(?P=quote)(?=[\s>|;&]|$)""")
"""The opening of a here-document, such as `<<EOF` or `<<-"EOF"`."""
_VARIABLE = re.compile(r"\$(?:(?P<bare>\w+)|\{(?P<braced>\w+)(?::?-(?P<default>[^}]*))?\})")
"""A variable, written as `$NAME`, `${NAME}` or `${NAME:-default}`."""
_GAP = r"(?:\s|\\\n)+"
"""The space between two words, which may continue on the next line."""
_FROM = re.compile(
    rf"\s*FROM{_GAP}(?:--\S+{_GAP})*(?P<image>[^\s\\]+)(?:{_GAP}AS{_GAP}(?P<stage>\S+))?", re.IGNORECASE
)
_WITH_FLAGS = re.compile(rf"\s*(?:COPY|RUN)(?:{_GAP}--\S+)+", re.IGNORECASE)
"""The start of a COPY or a RUN that has flags, up to the end of the flags."""
_SOURCE_IN_FLAG = re.compile(r"(?<=[-,=]from=)[^\s,]+")
"""The image or stage in `--from=NAME` or in `--mount=type=bind,from=NAME`."""
_NO_PLAIN_PATH = re.compile(r"""[*?$\["']""")
"""A sign of a pattern, a variable or quoting among the sources of a COPY."""


@dataclass(frozen=True)
class LeadingPart:
    """The instructions of a Dockerfile from its start to one of the RUN instructions of its first stage."""

    text: str
    sources: tuple[str, ...]
    """The paths of the build's context that it reads. The path "." stands for any that cannot be told."""
    is_last: bool
    """Whether nothing after it runs a command or copies a file."""


def _is_instruction(instruction: str, *keywords: str) -> bool:
    """Tell whether an instruction starts with one of the keywords, in any case."""
    return bool(re.match(rf"\s*({'|'.join(keywords)})\s", instruction, re.IGNORECASE))


def _instructions(text: str) -> Iterator[str]:
    """Yield each instruction with its continued lines and here-documents. Joined, they are the text again.

    A comment or an empty line between two instructions is yielded as if it were one.
    """
    lines = text.splitlines(keepends=True)
    start = 0
    while start < len(lines):
        end = _end_of_continued_lines(lines, start)
        head = "".join(lines[start:end])
        if _is_instruction(head, "RUN", "COPY", "ADD"):
            for opening in _HEREDOC.finditer(head):
                end = _end_of_heredoc(lines, end, opening["delimiter"])
        yield "".join(lines[start:end])
        start = end


def _end_of_continued_lines(lines: Sequence[str], start: int) -> int:
    """Return the index after the lines that backslashes join, among which may be comments and empty lines."""
    continues = False
    for index in range(start, len(lines)):
        line = lines[index].strip()
        if line and not line.startswith("#"):
            continues = line.endswith("\\")
        if not continues:
            return index + 1
    return len(lines)


def _end_of_heredoc(lines: Sequence[str], start: int, delimiter: str) -> int:
    """Return the index after a here-document's closing line, or `start` if there is no such line."""
    for index in range(start, len(lines)):
        if lines[index].strip() == delimiter:
            return index + 1
    return start


def replace_images(
    text: str,
    replace: Callable[[str], str],
    arguments: Mapping[str, str] | None = None,
    first_lines: Callable[[str], Sequence[str]] = lambda name: (),
) -> str:
    """Replace the name of each image in a FROM or a `from=` flag with what `replace` returns for it.

    ARG variables in a name are filled in first, from `arguments` or else from their defaults. The
    Dockerfile's own stages are left alone. `first_lines` gives the instructions to add after an image's FROM.
    """
    arguments = arguments or {}
    variables: dict[str, str] = {}
    stages = {"scratch"}  # `scratch` is the empty base. Like a stage, it is no image to look for.

    def value_of(variable: re.Match[str]) -> str:
        return variables.get(variable["bare"] or variable["braced"]) or variable["default"] or ""

    def expand(word: str) -> str:
        return _VARIABLE.sub(value_of, word).strip("\"'")

    def replace_unless_stage(word: str) -> str:
        name = expand(word)
        is_stage = name.lower() in stages or name.isdigit()  # A stage can also be given by its number.
        return word if is_stage else replace(name)

    rewritten = []
    for instruction in _instructions(text):
        if _is_instruction(instruction, "ARG"):
            for declaration in instruction.split()[1:]:
                name, _, default = declaration.partition("=")
                variables.setdefault(name, arguments.get(name, expand(default)))
        elif base := _FROM.match(instruction):
            start, end = base.span("image")
            instruction = instruction[:start] + replace_unless_stage(base["image"]) + instruction[end:]
            image = expand(base["image"])
            added_lines = () if image.lower() in stages else first_lines(image)
            if added_lines:
                instruction = "\n".join([instruction.rstrip(), *added_lines, ""])
            if base["stage"]:
                stages.add(base["stage"].lower())
        elif flags := _WITH_FLAGS.match(instruction):
            new_flags = _SOURCE_IN_FLAG.sub(lambda source: replace_unless_stage(source[0]), flags[0])
            instruction = new_flags + instruction[flags.end() :]
        rewritten.append(instruction)
    return "".join(rewritten)


def images_in(text: str) -> list[str]:
    """List the images that a Dockerfile names, each once and in their order."""
    names: list[str] = []

    def collect(name: str) -> str:
        if name not in names:
            names.append(name)
        return name

    replace_images(text, collect)
    return names


@functools.lru_cache  # The thousands of tasks in a set may have only a few different Dockerfiles.
def leading_parts(text: str) -> tuple[LeadingPart, ...]:
    """Cut a Dockerfile off after each RUN of its first stage, and return the parts, the shortest first."""
    instructions = list(_instructions(text))
    parts = []
    sources: list[str] = []
    stages = 0
    for end, instruction in enumerate(instructions, 1):
        if _is_instruction(instruction, "FROM"):
            stages += 1
            if stages > 1:
                break
        elif _is_instruction(instruction, "COPY", "ADD"):
            sources += _copied_paths(instruction)
        elif _is_instruction(instruction, "RUN"):
            if _WITH_FLAGS.match(instruction):  # A mount may show it any file of the context.
                sources.append(".")
            is_last = not any(_is_instruction(later, "RUN", "COPY", "ADD") for later in instructions[end:])
            parts.append(LeadingPart("".join(instructions[:end]), tuple(sources), is_last))
    return tuple(parts)


def _copied_paths(instruction: str) -> list[str]:
    """Return the paths that a COPY or an ADD reads, relative to the context."""
    first_line = instruction.replace("\\\n", " ").strip().partition("\n")[0]
    words = [word for word in first_line.split()[1:-1] if not word.startswith(("--", "<<"))]
    return ["." if _NO_PLAIN_PATH.search(word) else word.strip("/") or "." for word in words]


def without_early_volumes(text: str) -> str:
    """Leave out each VOLUME that a RUN follows. Older builders silently drop what that RUN writes there."""
    instructions = list(_instructions(text))
    runs = [index for index, instruction in enumerate(instructions) if _is_instruction(instruction, "RUN")]
    last_run = max(runs, default=0)
    early = [
        instruction for instruction in instructions[:last_run] if not _is_instruction(instruction, "VOLUME")
    ]
    return "".join(early + instructions[last_run:])


def last_argument(text: str, keyword: str) -> list[str]:
    """Return the words that the last stage's CMD or ENTRYPOINT runs, or none if it sets none."""
    argument = ""
    for instruction in _instructions(text):
        words = instruction.replace("\\\n", "").split(maxsplit=1)
        if not words:
            continue
        if words[0].upper() == "FROM":
            argument = ""
        elif words[0].upper() == keyword:
            argument = words[1].strip() if len(words) > 1 else ""
    with suppress(ValueError):  # The argument is a JSON list, or else a command for the shell.
        parsed = json.loads(argument)
        if isinstance(parsed, list):
            return [str(word) for word in parsed]
    return ["/bin/sh", "-c", argument] if argument else []


def without_heredocs(text: str) -> str:
    """Hand each here-document to the shell, for a builder that does not know them.

    That covers RUN, and a COPY of one here-document to a file. The builder refuses other forms.
    """
    rewritten = []
    for instruction in _instructions(text):
        script = _heredoc_as_script(instruction)
        rewritten.append(f"RUN {json.dumps(['/bin/sh', '-c', script])}\n" if script else instruction)
    return "".join(rewritten)


def _heredoc_as_script(instruction: str) -> str | None:
    """Return a shell script that does what an instruction with a here-document does, or None if none can."""
    keyword, _, argument = instruction.strip().partition(" ")
    first_line, _, body = argument.strip().partition("\n")
    if not body or not _HEREDOC.search(argument) or first_line.startswith("--"):
        return None
    opening = _HEREDOC.match(first_line)
    if keyword.upper() == "COPY" and opening:
        target = first_line[opening.end() :].strip()
        return f"mkdir -p {posixpath.dirname(target) or '.'} && cat > {target} {opening[0]}\n{body}"
    if keyword.upper() != "RUN":
        return None
    if opening and opening[0] == first_line:  # The here-document is itself the script.
        return None if body.startswith("#!") else body.rpartition("\n")[0]
    return argument
