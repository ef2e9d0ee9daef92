"""An OpenEnv server's tasks: those that it lists, or else one for each seed."""

import hashlib
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from shellcamp.core.errors import InputError, suggest
from shellcamp.core.openenv import EpisodeSettings, Remote, is_tbench, server_url
from shellcamp.core.task import Task
from shellcamp.environments.openenv.client import action_schema, ask
from shellcamp.recipe.tasks import OpenEnvSettings

MAX_TASKS = 100_000
_SEEDS = {"held_out": "0-19", "dev": "500-519", "train": "1000-1999"}
_SPLITS = {"held_out": ("test", "validation"), "dev": ("validation",), "train": ("train",)}
_SERVE = "shellcamp"
"""The name under which `shellcamp serve` lists its tasks."""


def remote_tasks(url: str, settings: OpenEnvSettings, use: str) -> list[Task]:
    """`use` is train, dev or held_out. Seeds of named families are known without asking the server."""
    try:
        url = server_url(url) if url else settings.url
    except ValueError as error:
        raise InputError(f"cannot use this URL: {error}") from None
    play = settings.model_dump(include=set(EpisodeSettings.model_fields))
    chosen, key = getattr(settings, use).strip(), f"tasks.openenv.{use}"
    seeded = bool(re.fullmatch(r"[\d\s,.-]+", chosen))
    if not settings.families:
        return _of_server(_remote(url, play), use, chosen, seeded)
    if chosen and not seeded:
        raise InputError(f"{key} = {chosen!r}, but families take seeds; give a range, such as 0-99")
    tasks, schemas = [], dict[str, dict[str, Any]]()
    for name, family in settings.families.items():
        if not (family.url or url):
            raise InputError(f"tasks.openenv.families.{name} has no server; set tasks.openenv.url")
        own: dict[str, Any] = {
            "reset": settings.reset | family.reset,
            "expect": settings.expect | family.expect,
        }
        remote = _remote(family.url or url, play | own)
        if "task_id" in remote.reset:  # As tbench2_env needs it, which lists no tasks.
            if remote.url not in schemas:
                schemas[remote.url] = action_schema(remote)
            remote = _fitted(remote, schemas[remote.url])
        tasks += _seeded(name, remote, parse_seeds(chosen or _SEEDS[use], key))
    return tasks


def _remote(url: str, play: dict[str, Any]) -> Remote:
    mcp = urlsplit(url).path.endswith("/mcp")
    return Remote(url=url.removesuffix("/mcp") if mcp else url, dialect="mcp" if mcp else "schema", **play)


def _fitted(remote: Remote, schema: dict[str, Any]) -> Remote:
    return remote.model_copy(update={"dialect": "terminal"}) if is_tbench(schema) else remote


def parse_seeds(text: str, key: str) -> list[int]:
    words = re.sub(r"\s*-\s*", "-", text).replace(",", " ").split()
    found = [re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", word) for word in words]
    spans = [range(int(each[1]), int(each[2] or each[1]) + 1) if each else range(0) for each in found]
    if not (spans and all(spans)) or sum(map(len, spans)) > MAX_TASKS:
        raise InputError(
            f"{key} = {text!r}; give up to {MAX_TASKS} seeds as numbers or ranges, such as 0-99,150"
        )
    return sorted({seed for span in spans for seed in span})


def _of_server(remote: Remote, use: str, chosen: str, seeded: bool) -> list[Task]:
    schema, names = action_schema(remote), ask(remote, "/list_environments")
    name = str(names[0]) if isinstance(names, list) and names else ""
    fields, remote = schema.get("properties") or {}, _fitted(remote, schema)
    route = f"/{quote(name, safe='')}"
    splits = ask(remote, f"{route}/splits") if name and not seeded else None
    if splits and isinstance(splits, list):
        tasks = [
            task
            for split in _splits(remote.url, splits, use, chosen)
            for task in _listed(name, remote, split, ask(remote, f"{route}/tasks", {"split": split}))
        ]
        if not tasks:
            raise InputError(
                f"{remote.url}: lists no {use} tasks; set tasks.openenv.{use} to a split or seeds"
            )
        uses = Counter(task.name for task in tasks)  # Results are stored by name.
        return [_renamed(task, n) if uses[task.name] > 1 else task for n, task in enumerate(tasks)]
    key = f"tasks.openenv.{use}"
    if chosen and not seeded:
        raise InputError(f"{key} = {chosen!r}, but {remote.url} lists no splits; give seeds, such as 0-99")
    return _seeded(
        name or "openenv", remote, parse_seeds(chosen or _SEEDS[use], key), [schema.get("title"), *fields]
    )


def _splits(url: str, listed: list[Any], use: str, chosen: str) -> list[str]:
    rows = [each if isinstance(each, dict) else {"name": each} for each in listed]
    kinds = {str(row.get("name")): row.get("type", row.get("name")) for row in rows}
    if chosen:
        if named := [name for name in kinds if name.lower() == chosen.lower()]:
            return named[:1]
        raise InputError(f"tasks.openenv.{use} = {chosen!r} is no split of {url}; {suggest(chosen, kinds)}")
    for wanted in _SPLITS[use]:
        if fitting := [name for name, kind in kinds.items() if kind == wanted]:
            return fitting
    if len(kinds) > 1 and use != "held_out":
        raise InputError(f"{url}: has no {use} split; set tasks.openenv.{use} to one of {', '.join(kinds)}")
    return list(kinds)


def _listed(family: str, remote: Remote, split: str, answer: Any) -> list[Task]:
    """A row may hold the answer, so only its digest is kept."""
    rows = answer.get("tasks") if isinstance(answer, dict) else None
    if not isinstance(rows, list) or len(rows) > MAX_TASKS:
        raise InputError(f"{remote.url}: gives no list of up to {MAX_TASKS} tasks for {split!r}; use seeds")
    tasks = []
    for index, given in enumerate(rows):
        row = given if isinstance(given, dict) else {"task_id": given}
        reset = {key: row[key] for key in ("task_id", "seed") if key in row} | {
            "split": split,
            "index": index,
        }
        name = str(row.get("task_id", row.get("id", f"{family}/{split}/{index}")))
        # Only a row with some text in it can be known again in another place.
        rest = {key: value for key, value in row.items() if key not in ("index", "split")}
        what = rest if any(isinstance(value, str | list | dict) for value in rest.values()) else [row, reset]
        played = remote.model_copy(update={"reset": reset | remote.reset})
        if family == _SERVE:
            dialect = "terminal" if row.get("kind") == "terminal" else "own_tools"
            played = played.model_copy(update={"dialect": dialect})
        task = _task(name, str(row.get("family") or family), played, [family, what, remote.meaning()])
        tasks.append(task)
    return tasks


def _seeded(family: str, remote: Remote, chosen: list[int], server: object = None) -> list[Task]:
    if "seed" in remote.reset:
        raise InputError("tasks.openenv: `reset` holds a seed; give seeds as train, dev and held_out instead")
    remotes = {seed: remote.model_copy(update={"reset": remote.reset | {"seed": seed}}) for seed in chosen}
    return [
        _task(f"{family}/{seed}", family, r, [family, server, r.meaning()]) for seed, r in remotes.items()
    ]


def _task(name: str, family: str, remote: Remote, content: object) -> Task:
    digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    path = Path(f"openenv:{quote(name)}")
    return Task(
        name=name, family=family, digest=digest, instruction="", path=path, kind="openenv", remote=remote
    )


def _renamed(task: Task, place: int) -> Task:
    return task.model_copy(update={"name": f"{task.name}/{place}"})
