"""Recognise a short request that asks for the same thing as a held-out task, in other words.

A request is reduced to its *terms*: the stems of the words that carry meaning, with the shell's synonyms made
one. Two requests are paraphrases if the cosine of their sets of terms is high. A term weighs more, the fewer
held-out tasks have it (its inverse document frequency). The weights depend on the held-out set alone, so a
task's verdict does not depend on the other training tasks.

No list of synonyms catches every wording. So an imported task also counts as a paraphrase if its solution is
a held-out task's, apart from the paths.
"""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

from shellcamp.core.task import Task
from shellcamp.environments.kind import kind_of
from shellcamp.tasks.comparison import instructions, words

IMPORTED = "imported_request"
"""The key in an imported task's metadata that holds its request as the source worded it."""
LEAST_COSINE = 0.7
"""Requests whose terms are this similar are paraphrases."""
_MAX_CHARACTERS = 800
"""A longer text is no short request. Two long texts on one subject share terms without being copies."""
_PATH = re.compile(r"(?<![\w*])(?:~|\.{1,2}|[\w.-]*)/[\w./-]*|\b[\w-]+\.[A-Za-z]\w{0,3}\b")
"""Matches a path, or the name of a file with its extension."""
_FILLERS = """a an the all any each every of in on at to into for from by with within inside under below as
is are was were be been being it its this that these those there here which what whose who whom where when how
do does did can could would will should i me my we us our you your please tell give want need like know let
and or then also just only so if have has had having s t named called given specified specific located stored
found present currently current working task using use up out them their they some one whole entire total
answer integer provide determine value result recursively recursive tree via per about"""
_SYNONYMS = """show print display output list view report write dump get return see find search look locate
    retrieve fetch identify check read
remove delete erase rm purge rid wipe unlink drop strip clear
create make generate new mkdir add
directory folder dir subdirectory subfolder
count number many tally
copy duplicate cp clone
move rename mv relocate
replace substitute swap change convert turn set modify edit update alter
size big large space usage long length
largest biggest
latest newest recent recently
contain content include hold mention match occur appear occurrence
unique distinct different deduplicate
first top beginning start begin head
last end bottom final tail
sort order arrange alphabetical alphabetically
compress zip gzip pack archive tar bundle
decompress unzip gunzip unpack extract uncompress
permission mode rights
symlink symbolic soft
user username account login
system machine computer host server
line row entry record
text string
empty blank
calculate compute sum
uppercase upper capital capitals
lowercase lower
not no without except exclude ignore skip
hash checksum digest
memory ram
run execute active"""
"""Each line has words that mean the same in a request. An indented line continues the one above."""


@lru_cache(maxsize=1 << 16)
def _stem(word: str) -> str:
    """Cut off the commonest English endings, so that "copies", "copied" and "copying" become one."""
    stem = re.sub(r"(?<=..)(ies|ied)$", "y", word)
    stem = re.sub(r"(?<=...)(ing|ed|(?<![su])s)$", "", stem)
    stem = re.sub(r"(?<=...)e$", "", stem)
    return re.sub(r"(?<=..)([a-z])\1$", r"\1", stem)


_FILLER_WORDS = frozenset(_FILLERS.split())
_CANONICAL = {
    _stem(word): _stem(group.split()[0])
    for group in re.split(r"\n(?! )", _SYNONYMS)
    for word in group.split()
}
"""For the stem of each synonym, the stem that stands for its whole group."""


def terms(request: str) -> frozenset[str]:
    """Return the terms of a request. A path is one term, so that it does not outweigh what is asked."""
    paths = [path.rstrip("./").rpartition("/")[2].casefold() for path in _PATH.findall(request)]
    stems = (_stem(word) for word in words(_PATH.sub(" ", request)) if word not in _FILLER_WORDS)
    return frozenset(_CANONICAL.get(stem, stem) for stem in stems).union(filter(None, paths))


def command_shape(command: str) -> str:
    """Return a command without its paths, quotes and spacing, which a copy may have changed."""
    bare = re.sub(r"""["'\\]|\bsudo | -print$""", "", command.strip())
    parts = re.findall(r"[|;<>]|[^\s|;<>]+", bare)
    # A part such as s/old/new/ is a script of sed, and no path.
    kept = (part for part in parts if part.startswith("s/") or not (_PATH.fullmatch(part) or part in ".~"))
    return " ".join(kept)


def _solution_shapes(task: Task) -> list[str]:
    """Return the shape of each command that is known to solve the task."""
    commands = [command for step in task.steps if step.references for command in step.references.commands]
    if not commands and not task.refusal:
        calls = kind_of(task).solution(task)
        commands = ["\n".join(str(arguments.get("command", "")) for _, arguments in calls)]
    return [shape for shape in map(command_shape, commands) if shape]


class ParaphraseIndex:
    """The short requests of one held-out set, indexed by their terms and by their solutions."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._tasks = [task for task in tasks if len(instructions(task)) <= _MAX_CHARACTERS]
        term_sets = [terms(instructions(task)) for task in self._tasks]
        self._holders: dict[str, list[int]] = defaultdict(list)
        """For each term, the indices of the tasks that have it."""
        for index, term_set in enumerate(term_sets):
            for term in term_set:
                self._holders[term].append(index)
        self._totals = [sum(map(self._weight, term_set)) for term_set in term_sets]
        self._by_solution = {shape: task for task in self._tasks for shape in _solution_shapes(task)}

    def _weight(self, term: str) -> float:
        """Return the square of a term's coordinate. A term that no task has counts as if one had it."""
        return math.log(2 + len(self._tasks) / max(1, len(self._holders.get(term, ()))))

    def _asked_by(self, request: str) -> Task | None:
        """Return the held-out task that a request paraphrases, if there is one."""
        if len(request) > _MAX_CHARACTERS:
            return None
        own_terms = sorted(terms(request))
        total = sum(map(self._weight, own_terms))
        shared: dict[int, float] = defaultdict(float)
        for term in own_terms:
            weight = self._weight(term)
            for index in self._holders.get(term, ()):
                shared[index] += weight
        cosines = {index: part / math.sqrt(total * self._totals[index]) for index, part in shared.items()}
        nearest = max(cosines, key=cosines.__getitem__, default=None)
        return self._tasks[nearest] if nearest is not None and cosines[nearest] >= LEAST_COSINE else None

    def original_of(self, task: Task) -> Task | None:
        """Return the held-out task that an imported task paraphrases, by its wording or by its solution."""
        for request in (instructions(task), str(task.metadata[IMPORTED])):
            if original := self._asked_by(request):
                return original
        for shape in _solution_shapes(task):
            if shape in self._by_solution:
                return self._by_solution[shape]
        return None
