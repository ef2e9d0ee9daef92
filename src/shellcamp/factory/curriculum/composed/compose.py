"""Draw one task: choose its operations and wordings, fill their slots, and frame the request.

A task is one operation, or a *composition*: a search (selectors and an action), a pipeline (a source and
stages), or a chain of steps. Held-out tasks are new in one of two ways. A wording belongs to one split
(see `wordings.py`), and so does a composition, by a hash of its parts' names.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from shellcamp.core.seeds import derive_seed
from shellcamp.factory.curriculum.composed.catalogue import Operation, catalogue
from shellcamp.factory.curriculum.composed.framing import Framer
from shellcamp.factory.curriculum.composed.scene import Scene
from shellcamp.factory.curriculum.composed.slots import SLOT_TYPES
from shellcamp.factory.curriculum.composed.slots.filler import SLOT, Slot, SlotContext, SlotFiller
from shellcamp.factory.curriculum.composed.slots.paths import PathSlot
from shellcamp.factory.curriculum.composed.wordings import IT, Form, Wording, tidy

COMPOSITIONS = ("search", "pipeline", "steps", "job")
"""The sorts of task that are put together from several operations. Each is also the name of a family."""

_STEPS = {"steps": (2, 2, 2, 3, 3, 4), "job": (5, 5, 6, 6, 7, 8, 9, 10)}
_SPLIT_BY_HASH = ("dev", "test", *("train",) * 8)
_CAN_BE_SAVED = ("lines", "exact", "words", "rows", "counts", "paths", "ranking", "number", "value")
_SAVED_SHARE = 0.1
_DONE = "# It worked."
"""The last turn of a task that asks for a check. The agent's line that submits follows it."""


@dataclass(frozen=True)
class ComposedCase:
    """One drawn task, before it is proved."""

    family: str
    sort: str
    parts: tuple[str, ...]
    """The names of the operations that the task is made of."""
    new: str
    """What training never has: `wording`, `composition`, `both`, or `nothing` for a training task."""
    instruction: str
    turns: tuple[str, ...]
    scene: Scene
    grading: Operation
    """The operation whose keys say how the task is graded, with its slots filled."""
    result_file: str = ""
    """The file that must hold the output, if the request asks to save it."""


def split_of_composition(names: Iterable[str]) -> str:
    """Return the split of a composition. Its parts alone decide, whatever their order."""
    return _SPLIT_BY_HASH[derive_seed("composition", *sorted(names)) % len(_SPLIT_BY_HASH)]


def draw_case(sort: str, operation: Operation | None, split: str, seed: int) -> ComposedCase:
    """Draw a task of one sort and split. Without an `operation`, it is a composition."""
    for attempt in range(1000):
        composer = _Composer(Scene(derive_seed(seed, attempt)), sort, split)
        try:
            return composer.single(operation) if operation else composer.composition()
        except _Misfit:
            continue
    raise AssertionError(f"no task of {operation.name if operation else sort} fits the split {split}")


class _Misfit(Exception):
    """What was drawn cannot be worded for the wanted split, so the task is drawn anew."""


@dataclass
class _Composer:
    """Draws one task."""

    scene: Scene
    sort: str
    split: str
    wants_new_wording: bool = False
    has_new_wording: bool = False
    has_new_composition: bool = False
    parts: list[Operation] = field(default_factory=list)

    @property
    def framer(self) -> Framer:
        """What puts this task's wordings into frames."""
        return Framer(self.scene)

    # One operation.

    def single(self, operation: Operation) -> ComposedCase:
        """Draw a task of one operation. In a held-out split, its wording is new."""
        self.parts = [operation]
        self.wants_new_wording = self.split != "train"
        return self._case(operation, self._wording(operation))

    def _wording(self, operation: Operation, fits: Callable[[Wording], bool] = lambda _: True) -> Wording:
        """Draw one of the wordings that fit, and choose among its alternatives."""
        fitting = [wording for wording in operation.wordings if fits(wording)]
        new = [wording for wording in fitting if self.wants_new_wording and wording.split == self.split]
        choices = new or [wording for wording in fitting if wording.split == "train"]
        if not choices:
            raise _Misfit
        self.has_new_wording |= bool(new)
        wording = self.scene.choice(choices)
        return replace(wording, text=self.scene.wording(wording.text))

    def _case(self, operation: Operation, wording: Wording) -> ComposedCase:
        """Finish a task that one operation solves, which may itself be put together from parts."""
        turns = operation.turns
        can_be_saved = operation.prints in _CAN_BE_SAVED and not (operation.is_live or operation.sort)
        is_saved = can_be_saved and wording.form in ("order", "noun") and self.scene.chance(_SAVED_SHARE)
        is_saved = is_saved and not re.search(r"&&|\n|\{(out|repo)\b|\bfor ", turns[0] + operation.given)
        if is_saved:
            wording = self.framer.wrapped(f"saved_{wording.form}", wording)
            turns = (f"{turns[0]} > {{out}}",)
        elif self.sort == "check":
            wording = self.framer.wrapped(
                "checked" if wording.form == "order" else "checked_sentence", wording
            )
            turns = (f"{turns[0]}\n{operation.confirm}", _DONE)
        if self.sort == "story":
            request = wording.text
        else:
            request = self.framer.framed(wording, "" if is_saved else operation.prints)
        filler = self._filler(operation, request, turns, is_saved=is_saved)
        return self._finished(
            operation.name,
            filler.said(request),
            [filler.shell(turn) for turn in turns],
            self._set_up(operation, filler),
            filler.shell("{out}") if is_saved else "",
        )

    def _finished(
        self, family: str, request: str, turns: Sequence[str], grading: Operation, result_file: str = ""
    ) -> ComposedCase:
        if self.wants_new_wording and not self.has_new_wording:
            raise _Misfit
        if self.has_new_composition:
            new = "both" if self.has_new_wording else "composition"
        else:
            new = "wording" if self.has_new_wording else "nothing"
        names = tuple(part.name for part in self.parts)
        return ComposedCase(
            family, self.sort, names, new, tidy(request), tuple(turns), self.scene, grading, result_file
        )

    # Slots.

    def _filler(
        self,
        operation: Operation,
        request: str,
        turns: Sequence[str],
        *,
        is_saved: bool = False,
        bound: dict[str, Slot] | None = None,
    ) -> SlotFiller:
        """Make the slots of an operation. A step of a chain gives `bound`, its ready-made slots."""
        commands = "\n".join([*turns, *operation.also, operation.expect, operation.check, *operation.loose])
        paths = {match["name"] for match in SLOT.finditer(request + commands) if _is_path(match["type"])}
        names_more = re.search(r"\.(sibling|edited|overlapping|raw|nested|stem)\}", request + commands)

        def context(name: str) -> SlotContext:
            is_joined = re.search(rf"\S\{{{name}\}}|\{{{name}\}}\S|\{{{name}\.", commands + request)
            return SlotContext(
                request,
                is_only_path=len(paths) == 1 and not names_more and bound is None,
                may_have_spaces=bound is None and not (is_joined or operation.files or operation.setup),
                is_one_of_many=bound is not None,
                is_saved=is_saved,
                changes_files=not operation.prints,
            )

        filler = SlotFiller(self.scene, SLOT_TYPES, operation.pick, context)
        filler.slots |= bound or {}
        given = [f"{{{name}}}" for name in operation.given.split()]
        filler.make(
            [
                *given,
                commands,
                request,
                operation.accept,
                operation.setup,
                *operation.files,
                *operation.files.values(),
            ]
        )
        return filler

    def _set_up(self, operation: Operation, filler: SlotFiller) -> Operation:
        """Add an operation's files to the scene. Return the operation with its grading's slots filled."""
        filler.finish()
        for path, text in operation.files.items():
            self.scene.write(filler.shell(path), filler.shell(text))
        if operation.setup:
            self.scene.commands.append(filler.shell(operation.setup.strip()))
        filled: dict[str, object] = {
            key: filler.shell(getattr(operation, key)) for key in ("expect", "accept", "check")
        }
        filled |= {key: tuple(map(filler.shell, getattr(operation, key))) for key in ("also", "loose")}
        return operation.model_copy(update=filled)

    # Compositions.

    def composition(self) -> ComposedCase:
        """Draw a task of several operations. In a held-out split, its wording or its composition is new."""
        scene = self.scene
        is_chain = self.sort in _STEPS
        if self.split != "train":
            # Chains are so many that training meets few of them, so each held-out one counts as new.
            self.has_new_composition = is_chain or scene.chance(0.6)
            self.wants_new_wording = not self.has_new_composition or scene.chance(0.4)
        draw_parts = {"search": self._search_parts, "pipeline": self._pipeline_parts}.get(
            self.sort, self._steps
        )
        wanted = self.split if self.has_new_composition else "train"
        while True:
            self.parts = draw_parts()
            # The simplest commands are what a model must know, so they are never held out.
            is_simple = len(self.parts) < 3 and not is_chain
            if wanted == ("train" if is_simple else split_of_composition(part.name for part in self.parts)):
                break
        if is_chain:
            return self._chain()
        return self._search() if self.sort == "search" else self._pipeline()

    def _weighted(self, operations: Sequence[Operation]) -> Operation:
        return self.scene.choices(operations, [operation.weight for operation in operations])[0]

    def _merged(self, run: str, last: Operation, **changes: object) -> Operation:
        """Make one operation of the parts. `last` is the part that decides how it is graded."""
        update = {
            "name": self.sort,
            "run": run,
            "given": " ".join(part.given for part in reversed(self.parts)),
            "pick": {name: choices for part in self.parts for name, choices in part.pick.items()},
        }
        return last.model_copy(update=update | changes)

    def _search_parts(self) -> list[Operation]:
        parts = [self._weighted(catalogue().actions)]
        for _ in range(self.scene.choice((1, 1, 1, 2, 2))):
            taken = {trait for part in parts for trait in part.traits}
            parts.insert(
                0, self._weighted([one for one in catalogue().selectors if taken.isdisjoint(one.traits)])
            )
        return parts

    def _search(self) -> ComposedCase:
        """Draw a `find` command, whose selectors wrap the word "files" and whose action wraps them."""
        *selectors, action = self.parts
        place_comes_first = self.scene.chance(0.5)
        files = "files {tree.inside}" if place_comes_first else "files"
        ends_in_clause = False
        for selector in selectors:
            text = self._wording(selector).text
            # Without "and", the second clause of "files that ann owns older than 3 days" is hard to place.
            follows_clause = ends_in_clause and re.match(r"\{it\} \w", text) and files[-1] != ","
            files = text.replace(IT, f"{files} and" if follows_clause else files)
            ends_in_clause = ends_in_clause or not text.endswith(IT)
        files += "" if place_comes_first else " {tree.inside}"
        wording = self._wording(action)
        find = " ".join(["find {tree} -type f", *(selector.turns[0] for selector in selectors)])
        operation = self._merged(
            action.turns[0].replace("{find}", find),
            action,
            also=tuple(command.replace("{find}", find) for command in action.also),
        )
        return self._case(operation, replace(wording, text=wording.text.replace(IT, files)))

    def _pipeline_parts(self) -> list[Operation]:
        parts = [self._weighted(catalogue().sources)]
        is_whole_file = parts[0].turns[0].startswith("cat ")
        stream = parts[0].gives
        for _ in range(self.scene.choice((1, 1, 1, 2, 2, 3)) + (is_whole_file and self.scene.chance(0.6))):
            used = {trait for part in parts for trait in part.traits}
            stages = [stage for stage in catalogue().stages if stream in stage.takes and stage not in parts]
            if stages := [stage for stage in stages if used.isdisjoint(stage.traits)]:
                parts.append(self._weighted(stages))
                stream = parts[-1].gives or stream
        return parts

    def _pipeline(self) -> ComposedCase:
        """Draw a pipeline. Its first stage may wrap the words for the source, and later ones are clauses."""
        source, first, *rest = self.parts
        noun = self._wording(source).text
        forms: tuple[Form, ...] = ("order", "noun")
        head = self._wording(first, lambda wording: not rest or wording.form in forms)
        if "{it" in head.text:
            text = head.text.replace("{it.bare}", noun.removeprefix("the ")).replace(IT, noun)
            clauses = [self.framer.frame("take", text) if rest and head.form == "noun" else text]
        else:
            clauses = [self.framer.frame("take", noun), head.text]
        clauses += [self._wording(stage, lambda wording: "{it" not in wording.text).text for stage in rest]
        wording = (
            Wording(clauses[0], head.form)
            if len(clauses) == 1
            else self.framer.joined(clauses, may_be_list=False)
        )

        commands = [part.turns[0] for part in self.parts]
        subject = next(
            match["name"] for match in SLOT.finditer(commands[0] + noun) if _is_path(match["type"])
        )
        if (
            commands[0].startswith("cat ") and "{input}" in commands[1]
        ):  # The first stage reads the file itself.
            commands[:2] = [commands[1].replace("{input}", commands[0].removeprefix("cat "))]
        run = re.sub(r"( <)? \{input\}", "", " | ".join(commands))
        run = re.sub(r"\Agrep ([^|]*) \| wc -l\Z", r"grep -c \1", run) if " -o" not in run else run
        run = re.sub(r"sort -u([^|]*) \| sort( -r|)(?= \||\Z)(?! \| uniq)", r"sort -u\2\1", run)
        last = self.parts[-1]
        # A filter alone may print its lines in any order, but not once the request has asked for one.
        keeps_order = last.prints == "rows" and any("order" in part.traits for part in self.parts)
        prints = "lines" if keeps_order and not last.gives else last.prints
        operation = self._merged(run.replace("{source.", f"{{{subject}."), last, prints=prints)
        return self._case(operation, replace(wording, text=wording.text.replace("{source.", f"{{{subject}.")))

    def _steps(self) -> list[Operation]:
        """Draw the operations of a chain. Most of them can work on what the one before has left."""
        steps: list[Operation] = []
        for _ in range(self.scene.choice(_STEPS[self.sort])):
            choices = [operation for operation in _chainable() if operation not in steps]
            left = steps[-1].leaves.partition(" ")[0] if steps else ""
            linked = [operation for operation in choices if _can_take(operation, left)]
            steps.append(self._weighted(linked if linked and self.scene.chance(0.75) else choices))
        return steps

    def _chain(self) -> ComposedCase:
        """Draw a job of several steps, each of which changes something."""
        clauses, commands = [], []
        left_type, left_path = "", ""
        is_only_subject = False  # Whether the step before named one path, which "it" can then stand for.
        for step in self.parts:
            text = self._wording(step, lambda wording: wording.form == "order").text
            bound: dict[str, Slot] = {}
            if _can_take(step, left_type):
                slot = bound[left_type] = PathSlot(self.scene, SlotContext(text), left_path)
                if is_only_subject and self.scene.chance(0.6):
                    slot.whole = slot.whole._replace(said="it")
            filler = self._filler(step, text, step.turns, bound=bound)
            # The frames go around the filled clauses, whose first words are all the wording's own.
            clauses.append(filler.said(text))
            commands.append(filler.shell(step.turns[0]))
            left_type, _, left = step.leaves.partition(" ")
            left_path = filler.shell(left)
            is_only_subject = sum(_is_path(match["type"]) for match in SLOT.finditer(text)) == 1
            self._set_up(step, filler)
        wording = self.framer.joined(clauses, may_be_list=True)
        grading = Operation(name=self.sort, topic="", run="", say="")
        mask = min(step.mode_mask for step in self.parts)
        if mask != grading.mode_mask and sum("chmod" in command for command in commands) > 1:
            raise _Misfit  # The mask holds for all files, so it would hide another step's wrong mode.
        grading = grading.model_copy(update={"mode_mask": mask})
        return self._finished(self.sort, self.framer.framed(wording, ""), ["\n".join(commands)], grading)


def _is_path(slot_type: str) -> bool:
    return SLOT_TYPES.get(slot_type, Slot).is_path


@cache
def _chainable() -> list[Operation]:
    return [operation for operation in catalogue().operations if operation.chains]


def _can_take(operation: Operation, slot_type: str) -> bool:
    """Tell whether a step can work on what another has left, whatever its content, and keeps it."""
    run = operation.turns[0]
    parts = re.findall(rf"\{{{slot_type}\.(\w+)", run + operation.say + operation.leaves)
    is_plain = f"{slot_type}." not in operation.given and {"sibling", "name", "raw", "path"}.issuperset(parts)
    return f"{{{slot_type}}}" in run and is_plain and not re.match(r"rm |: >|truncate|> ", run)
