"""Find out whether a model was trained on a benchmark's tasks.

If it was, its score is labelled `proxy`, which means that it cannot be quoted as the benchmark's own.

A run stores the prompts that it trains on, so its checkpoints can be checked against any benchmark later.
For a model without a run, the recipe's training data is read instead.
"""

import gzip
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.core.openenv import is_url
from shellcamp.core.tally import Tally
from shellcamp.core.task import Task
from shellcamp.formats.conversations import Conversation
from shellcamp.recipe import Recipe, SftSettings, TaskSettings
from shellcamp.store.documents import FORMAT, Corrupt, parse_document
from shellcamp.store.lineage import ancestors, run_of_checkpoint
from shellcamp.store.runs import Manifest, read_manifest, task_entry
from shellcamp.tasks.checkouts import checkout_of
from shellcamp.tasks.comparison import instructions
from shellcamp.tasks.discover import load_tasks
from shellcamp.tasks.held_out import HeldOutIndex
from shellcamp.tasks.raw_sets import is_raw_set, read_raw_set
from shellcamp.tasks.sft_data import conversations, opening

PROMPTS = "prompts.jsonl.gz"
"""The name of a file of training prompts, with one JSON object on each line.

The file in a run's folder has the training tasks' instructions. That in `sft` has the prompts of `sft.data`.
"""


@dataclass(frozen=True)
class Prompt:
    """What a model was asked in training."""

    task_digest: str
    """The digest of the task that the prompt comes from, if that is known."""
    messages: Sequence[str]

    @staticmethod
    def of_task(task: Task) -> "Prompt":
        """Return the prompt of a training task, which is its instructions."""
        return Prompt(task.digest, [instructions(task)])

    @staticmethod
    def of_conversation(conversation: Conversation) -> "Prompt":
        """Return the prompt of a conversation, which is all messages before its first reply."""
        return Prompt(conversation.origin.task_digest, opening(conversation))


@contextmanager
def recording_prompts(folder: Path) -> Iterator[Callable[[Prompt], object]]:
    """Yield a function that records a prompt. The file is replaced only if the block ends well."""
    draft = folder / f".{PROMPTS}.partial"
    with gzip.open(draft, "wt", compresslevel=3) as file:
        yield lambda prompt: print(json.dumps({"format": FORMAT, **vars(prompt)}), file=file)
    draft.replace(folder / PROMPTS)


def contamination(tasks: Sequence[Task], model: str, recipe: Recipe | None = None) -> tuple[str, ...]:
    """Return the reasons, as phrases for the report, why `model` may have been trained on these tasks.

    There are none unless `tasks` belong to a named benchmark. `model` is a name or a checkpoint's folder. If
    no run records how a served model or a folder was trained, the training data of `recipe` is checked.
    """
    if not checkout_of(tasks):
        return ()
    index = HeldOutIndex(tasks, ())
    runs = list(_runs_behind(model))
    seen: set[str] = set()
    reasons = []
    for folder, manifest in runs:
        seen |= _listed(tasks, manifest)
        try:
            seen |= _asked(index, _prompts_of_run(folder, manifest))
        except InputError as error:
            reasons.append(f"the model's training data cannot be checked: {error}")
    if recipe and not runs and (recipe.model.base_url or (model and Path(model).is_dir())):
        seen |= _asked(index, _prompts_of_training(recipe.tasks, recipe.sft))
    if seen:
        reasons.append(
            f"{len(seen)} of {len(tasks)} tasks are in the model's training data, such as {min(seen)}"
        )
    return tuple(reasons)


def _listed(tasks: Sequence[Task], manifest: Manifest) -> set[str]:
    """Return the names of the tasks whose content or instruction is among a run's training tasks."""
    digests = set()
    for entry in manifest.tasks.values():
        digests |= {entry.digest, entry.instruction_digest}
    digests.discard("")
    return {task.name for task in tasks if digests & {task.digest, task_entry(task).instruction_digest}}


def _asked(index: HeldOutIndex, prompts: Iterable[Prompt]) -> set[str]:
    """Return the names of the held-out tasks that any of the prompts asks for."""
    found = (index.attempted(prompt.task_digest, prompt.messages) for prompt in prompts)
    return {task.name for task in found if task}


def _runs_behind(model: str) -> Iterator[tuple[Path, Manifest]]:
    """Yield the run of a checkpoint, and those whose checkpoints it was trained from."""
    for checkpoint in [model, *ancestors(model)]:
        if run := run_of_checkpoint(checkpoint):
            yield run, read_manifest(run)


def _prompts_of_run(run: Path, manifest: Manifest) -> Iterator[Prompt]:
    """Yield the prompts that a run recorded. If it recorded none for its `sft.data`, that is read again."""
    if (run / PROMPTS).exists():
        yield from _read_prompts(run / PROMPTS)
    if (run / "sft" / PROMPTS).exists():
        yield from _read_prompts(run / "sft" / PROMPTS)
    elif data := manifest.settings.get("sft.data"):
        yield from _prompts_of_data(SftSettings(data=data, min_reward=manifest.settings["sft.min_reward"]))


def _read_prompts(path: Path) -> Iterator[Prompt]:
    try:
        with gzip.open(path) as file:
            for line in file:
                yield Prompt(**parse_document(line, path))
    except (OSError, EOFError, TypeError, zlib.error) as error:
        raise Corrupt(f"{path}: damaged; restore it") from error


def _prompts_of_data(settings: SftSettings) -> Iterator[Prompt]:
    return map(Prompt.of_conversation, conversations(settings, Tally()))


def _prompts_of_training(tasks: TaskSettings, sft: SftSettings | None) -> Iterator[Prompt]:
    """Yield the prompts of a recipe's training tasks and of its SFT data."""
    sources = [("tasks.train=''", tasks.train)]
    sources += [("tasks.mix={}", mixed.path) for mixed in tasks.mix.values()]
    for without, source in sources:
        if source and not is_url(source):  # The tasks on a server cannot be read from here.
            with _needed_for_the_label(without):
                if is_raw_set(source):  # Which of its rows gave tasks is known only to a run.
                    yield from (Prompt("", [row.request]) for row in read_raw_set(source).readable)
                else:
                    yield from map(Prompt.of_task, load_tasks(source))
    if sft and sft.data:
        with _needed_for_the_label("sft=false"):
            yield from _prompts_of_data(sft)


@contextmanager
def _needed_for_the_label(without: str) -> Iterator[None]:
    """Add to an error why `eval` reads training data, and that the override `without` skips it."""
    try:
        yield
    except InputError as error:
        raise InputError(
            f"the recipe's training data is checked for overlap with the benchmark; --set {without} "
            f"skips that: {error}"
        ) from error
