"""A run directory: who may write to it, and with which settings."""

import fcntl
import hashlib
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from shellcamp.core.errors import InputError
from shellcamp.core.task import Record, Task
from shellcamp.recipe import Recipe, Section
from shellcamp.store.documents import Corrupt, read_document, write_document

MANIFEST = "run.json"
FREE_SETTINGS = (
    "*.search_key_env",
    "*.search_url",
    "cluster",
    "ray",
    "tracking",
    "vllm",
    "learner.activation_checkpointing",
    "learner.hosts",
    "learner.nodes",
    "learner.ranks",
    "distill.checkpoint_every",
    "eval.attempts",
    "eval.sets",  # Each set's own folder guards them.
    "learner.micro_batch_tokens",
    "model.api_key_env",
    "model.base_url",
    "model.cache_tokens",
    "model.device",
    "model.retries",
    "model.timeout",
    "reward.judge.api_key_env",
    "reward.judge.base_url",
    "reward.judge.concurrency",
    "reward.judge.retries",
    "reward.judge.timeout",
    "rl.checkpoint_every",
    "rl.max_groups",
    "rl.steps",
    "rollout.concurrency",
    "rollout.retries",
    "sandbox.allow_env",
    "sandbox.allow_hosts",
    "sandbox.allow_indexes",
    "sandbox.builds",
    "sandbox.cache_gb",
    "sandbox.pip_index",
    "sandbox.proxy",
    "sandbox.pull",
    "sandbox.python_mirror",
    "sft.checkpoint_every",
    "tasks.audit",
    "tasks.held_out",
    "tasks.mix.*.path",
    "tasks.openenv",
    "tasks.train",
)
"""These may change between starts. Tasks are compared by content, so their folders may move."""


def is_free(key: str) -> bool:
    return any(fnmatchcase(key, free) or key.startswith(f"{free}.") for free in FREE_SETTINGS)


class TaskEntry(Record):
    family: str
    digest: str
    metadata: dict[str, Any] = {}
    images: tuple[str, ...] = ()
    instruction_digest: str = ""
    """Finds a task again that was renamed or repackaged."""
    kind: str = "terminal"


def task_entry(task: Task) -> TaskEntry:
    words = " ".join(task.instruction.lower().split()).encode(errors="replace")
    return TaskEntry(
        family=task.family,
        digest=task.digest,
        metadata=task.metadata,
        images=task.images,
        kind=task.kind,
        instruction_digest=hashlib.sha256(words).hexdigest()[:16] if words else "",
    )


class Change(Record):
    at: str
    key: str
    before: Any
    after: Any


class Manifest(Record):
    kind: Literal["eval", "run"]
    settings: dict[str, Any]
    tasks: dict[str, TaskEntry] = {}
    sets: tuple[str, ...] = ("held_out",)
    """The names of a run's held-out sets, in order."""
    left_out: dict[str, int] = {}
    """How many tasks a run kept from training, by the reason."""
    benchmark: str | None = None
    scaffold: str = ""
    """A hash of the agent's source file."""
    scaffold_is_own: bool = False
    """That file is the user's, so an upgrade of shellcamp does not change it."""
    sources: dict[str, str] = {}
    """For each setting that names the user's own code, a digest of that code."""
    label_reasons: tuple[str, ...] = ()
    changes: tuple[Change, ...] = ()
    version: str = version("shellcamp")


def held_out_folders(run: Path, names: Sequence[str]) -> dict[str, Path]:
    """Return the folder that holds each set's evaluations. The first set's is `eval`."""
    return {name: run / (f"eval-{name}" if place else "eval") for place, name in enumerate(names)}


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def read_manifest(folder: Path) -> Manifest:
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder}: holds no {MANIFEST}; give a folder that `eval` or `run` wrote")
    try:
        return Manifest.model_validate(read_document(folder / MANIFEST))
    except ValidationError as error:
        raise Corrupt(f"{folder / MANIFEST}: damaged; restore it, or use another folder") from error


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One writer at a time. The lock goes with its process, however that ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        fd = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise InputError(
            f"{folder}: cannot be used as a folder ({error.strerror}); pick another --out"
        ) from error
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"{folder}: another shellcamp is writing here; wait, or pick another --out"
            ) from None
        yield
    finally:
        os.close(fd)


def would_mix(folder: Path, key: str, before: object, after: object) -> InputError:
    return InputError(
        f"{folder}: {key} was {before!r} and is now {after!r}, which would mix results; "
        "set it back, or pick another --out"
    )


def require_empty(folder: Path) -> None:
    """Hidden files do not count."""
    if folder.is_file() or any(not path.name.startswith(".") for path in folder.glob("*")):
        raise InputError(f"{folder}: holds other files; give --out a new or empty folder")


def begin(
    folder: Path, manifest: Manifest, *, unused: tuple[str, ...], settled: Collection[str] = ()
) -> None:
    """Start a run or resume it.

    `unused` has the prefixes of the settings that no stored result depends on; "" stands for all.
    `settled` names the tasks that stored results depend on.
    """
    changes: list[Change] = []
    if (folder / MANIFEST).exists():
        old = read_manifest(folder)
        if old.kind != manifest.kind:
            raise InputError(f"{folder}: was written by `{old.kind}`; pick another --out")
        now = datetime.now(UTC).isoformat(timespec="seconds")
        changes += old.changes
        for key, before, after in changed_settings(old.settings, manifest.settings):
            if not key.startswith(unused) and _mixes_results(key, old, settled):
                raise would_mix(folder, key, before, after)
            changes.append(Change(at=now, key=key, before=before, after=after))
        for key, before, after in _changed_sources(old, manifest):
            if not key.startswith(unused) and not is_free(key):
                raise InputError(
                    f"{folder}: the code of {key} = {manifest.settings[key]!r} was edited since results "
                    "were stored, which would mix results; put it as it was, or pick another --out"
                )
            changes.append(Change(at=now, key=f"code of {key}", before=before, after=after))
        if old.scaffold != manifest.scaffold:
            changes.append(Change(at=now, key="scaffold", before=old.scaffold, after=manifest.scaffold))
        for name in sorted(old.tasks.keys() | manifest.tasks.keys()):
            before, after = (run.tasks[name].digest if name in run.tasks else None for run in (old, manifest))
            if before == after:
                continue
            if name in settled:
                change = "has changed" if before else "is new, or can run here only now,"
                raise InputError(
                    f"{folder}: task {name!r} {change if after else 'has gone, or can run here no more,'} "
                    "since results were stored; put it as it was, or pick another --out"
                )
            changes.append(Change(at=now, key=f"task {name}", before=before, after=after))
    else:
        require_empty(folder)
    write_document(folder / MANIFEST, manifest.model_copy(update={"changes": tuple(changes)}).model_dump())


def changed_settings(stored: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Yield each flat recipe key that differs, with its value before and after.

    A key that is newer than the stored settings had its default. One that recipes no longer have
    is no change.
    """
    before, after = (dict(_defaults(Recipe, "", keys)) | dict(keys) for keys in (stored, now))
    for key in sorted(stored.keys() | now.keys()):
        if before.get(key) != after.get(key) and (key in now or not _is_retired(key)):
            yield key, before.get(key), after.get(key)


def _defaults(section: type[Section], prefix: str, keys: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Yield the default of every key in the tables that `keys` show to be present."""
    for name, field in section.model_fields.items():
        key, inner = prefix + name, _section_in(field.annotation)
        below = [other.removeprefix(f"{key}.") for other in keys if other.startswith(f"{key}.")]
        if inner and get_origin(field.annotation) is dict:
            for entry in {
                rest.rpartition(".")[0] for rest in below if rest.rpartition(".")[2] in inner.model_fields
            }:
                yield from _defaults(inner, f"{key}.{entry}.", keys)
        elif inner and (below or field.default is not None):
            yield from _defaults(inner, f"{key}.", keys)
        elif not field.is_required() and not below:
            default = to_jsonable_python(field.get_default(call_default_factory=True))
            yield from flatten({key: default}).items()


def _section_in(annotation: Any) -> type[Section] | None:
    """Return the class of a table, whether it is plain, optional, or one of several by name."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


def _is_retired(key: str) -> bool:
    """Whether a stored key is one that its table no longer has."""
    section: type[Section] | None = Recipe
    names = key.split(".")
    while section and names:
        if not (field := section.model_fields.get(names.pop(0))):
            return section is not Recipe and key != "model.weights"
        if get_origin(field.annotation) is dict:  # The names in such a table are the user's.
            return False
        section = _section_in(field.annotation)
    return False


def _changed_sources(old: Manifest, new: Manifest) -> Iterator[tuple[str, str, str]]:
    for key, digest in new.sources.items():
        if old.sources.get(key, digest) != digest:
            yield key, old.sources[key], digest
    # A folder may have only the hash of the agent's file.
    if not old.sources and new.scaffold_is_own and old.scaffold not in ("", new.scaffold):
        yield "agent.name", old.scaffold, new.scaffold


def _mixes_results(key: str, old: Manifest, settled: Collection[str]) -> bool:
    if key == "model.name":
        return "model.weights" not in old.settings  # A folder is known by its weights, and may move.
    if key.startswith("sandbox.images."):
        # A new substitute is harmless unless a result was got on the image that it replaces.
        used = {
            f"sandbox.images.{image}"
            for name in old.tasks.keys() & settled
            for image in old.tasks[name].images
        }
        own = used - old.settings.keys()
        replaces = key in own or (key == "sandbox.images.*" and bool(own))
        return replaces or key in old.settings or "sandbox.images.*" in old.settings
    return not is_free(key)
