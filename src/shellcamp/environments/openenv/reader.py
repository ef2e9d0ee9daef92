"""Make the tasks of an OpenEnv server.

An OpenEnv server hosts an RL environment, and a task is a set of arguments for its reset. If the settings
have *families*, which are named sets of such arguments, each family gets a task for each seed. Otherwise the
tasks are those that the server lists in its splits, such as `train`. A server without splits gets a task for
each seed.

Throughout, `use` is "train", "dev" or "held_out", and `chosen` is the setting of that name: a split, seeds
such as `0-99`, or nothing.
"""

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
from shellcamp.environments.openenv.client import action_schema, request_json
from shellcamp.recipe.tasks import OpenEnvSettings

MAX_TASKS = 100_000
"""The most tasks that a split or a list of seeds may have."""
_DEFAULT_SEEDS = {"held_out": "0-19", "dev": "500-519", "train": "1000-1999"}
_DEFAULT_SPLITS = {"held_out": ("test", "validation"), "dev": ("validation",), "train": ("train",)}
"""The types of split that serve each use, in order of preference."""
_SERVE = "shellcamp"
"""The name under which `shellcamp serve` lists its tasks."""
_LOOKS_LIKE_SEEDS = re.compile(r"[\d\s,.-]+")
_SEED_RANGE = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?")


def remote_tasks(url: str, settings: OpenEnvSettings, use: str) -> list[Task]:
    """Return a server's tasks for a `use`: train, dev or held_out. An empty `url` means the settings' own."""
    try:
        url = server_url(url) if url else settings.url
    except ValueError as error:
        raise InputError(f"cannot use this URL: {error}") from None
    episode_settings = settings.model_dump(include=set(EpisodeSettings.model_fields))
    chosen = getattr(settings, use).strip()  # It names a split or seeds, or is empty.
    if settings.families:
        return _tasks_of_families(url, settings, episode_settings, use, chosen)
    return _tasks_of_server(_make_remote(url, episode_settings), use, chosen)


def _tasks_of_families(
    url: str, settings: OpenEnvSettings, episode_settings: dict[str, Any], use: str, chosen: str
) -> list[Task]:
    """Make a task for each seed of each family. That seldom needs the server to be up."""
    key = f"tasks.openenv.{use}"
    if chosen and not _LOOKS_LIKE_SEEDS.fullmatch(chosen):
        raise InputError(f"{key} = {chosen!r}, but families take seeds; give a range, such as 0-99")
    tasks = []
    schemas: dict[str, dict[str, Any]] = {}
    for name, family in settings.families.items():
        if not (family.url or url):
            raise InputError(f"tasks.openenv.families.{name} has no server; set tasks.openenv.url")
        overrides: dict[str, Any] = {
            "reset": settings.reset | family.reset,
            "expect": settings.expect | family.expect,
        }
        remote = _make_remote(family.url or url, episode_settings | overrides)
        if "task_id" in remote.reset:  # The server may be tbench2_env, which lists no tasks.
            if remote.url not in schemas:
                schemas[remote.url] = action_schema(remote)
            remote = _with_dialect(remote, schemas[remote.url])
        tasks += _seeded_tasks(name, remote, parse_seeds(chosen or _DEFAULT_SEEDS[use], key))
    return tasks


def _make_remote(url: str, episode_settings: dict[str, Any]) -> Remote:
    if urlsplit(url).path.endswith("/mcp"):
        return Remote(url=url.removesuffix("/mcp"), dialect="mcp", **episode_settings)
    return Remote(url=url, dialect="schema", **episode_settings)


def _with_dialect(remote: Remote, schema: dict[str, Any]) -> Remote:
    """Mark the server as a terminal if it takes the actions of tbench2_env, which serves Terminal-Bench 2."""
    return remote.model_copy(update={"dialect": "terminal"}) if is_tbench(schema) else remote


def parse_seeds(text: str, key: str) -> list[int]:
    """Read seeds such as `0-99,150`, and return them in order. `key` names the setting in an error."""
    spans = []
    for word in re.sub(r"\s*-\s*", "-", text).replace(",", " ").split():
        match = _SEED_RANGE.fullmatch(word)
        if match:
            spans.append(range(int(match[1]), int(match[2] or match[1]) + 1))
        else:
            spans.append(range(0))  # An empty range is refused below, as one that runs backwards is.
    if not spans or not all(spans) or sum(map(len, spans)) > MAX_TASKS:
        raise InputError(
            f"{key} = {text!r}; give up to {MAX_TASKS} seeds as numbers or ranges, such as 0-99,150"
        )
    return sorted(set().union(*spans))


def _tasks_of_server(remote: Remote, use: str, chosen: str) -> list[Task]:
    """Return the tasks that a server lists, or else make one for each seed."""
    schema = action_schema(remote)
    remote = _with_dialect(remote, schema)
    names = request_json(remote, "/list_environments")
    name = str(names[0]) if isinstance(names, list) and names else ""
    wants_seeds = _LOOKS_LIKE_SEEDS.fullmatch(chosen)
    if name and not wants_seeds:
        splits = request_json(remote, _route(name, "splits"))
        if splits and isinstance(splits, list):
            return _tasks_of_splits(name, remote, _choose_splits(remote.url, splits, use, chosen), use)
    key = f"tasks.openenv.{use}"
    if chosen and not wants_seeds:
        raise InputError(f"{key} = {chosen!r}, but {remote.url} lists no splits; give seeds, such as 0-99")
    server_identity = [schema.get("title"), *(schema.get("properties") or {})]
    seeds = parse_seeds(chosen or _DEFAULT_SEEDS[use], key)
    return _seeded_tasks(name or "openenv", remote, seeds, server_identity)


def _route(environment_name: str, resource: str) -> str:
    return f"/{quote(environment_name, safe='')}/{resource}"


def _choose_splits(url: str, listed: list[Any], use: str, chosen: str) -> list[str]:
    """Return the name of the chosen split, or else the names of the splits whose type suits the use."""
    rows = [split if isinstance(split, dict) else {"name": split} for split in listed]
    types = {str(row.get("name")): row.get("type", row.get("name")) for row in rows}
    if chosen:
        for name in types:
            if name.lower() == chosen.lower():
                return [name]
        raise InputError(f"tasks.openenv.{use} = {chosen!r} is no split of {url}; {suggest(chosen, types)}")
    for wanted in _DEFAULT_SPLITS[use]:
        if fitting := [name for name in types if types[name] == wanted]:
            return fitting
    if len(types) > 1 and use != "held_out":
        raise InputError(f"{url}: has no {use} split; set tasks.openenv.{use} to one of {', '.join(types)}")
    return list(types)


def _tasks_of_splits(family: str, remote: Remote, splits: list[str], use: str) -> list[Task]:
    """Fetch the tasks of these splits, and give each a name of its own."""
    tasks = []
    for split in splits:
        answer = request_json(remote, _route(family, "tasks"), {"split": split})
        rows = answer.get("tasks") if isinstance(answer, dict) else None
        if not isinstance(rows, list) or len(rows) > MAX_TASKS:
            raise InputError(
                f"{remote.url}: gives no list of up to {MAX_TASKS} tasks for {split!r}; use seeds"
            )
        tasks += [_listed_task(family, remote, split, index, row) for index, row in enumerate(rows)]
    if not tasks:
        raise InputError(f"{remote.url}: lists no {use} tasks; set tasks.openenv.{use} to a split or seeds")
    name_counts = Counter(task.name for task in tasks)
    for position, task in enumerate(tasks):
        if name_counts[task.name] > 1:  # Results are stored by name.
            tasks[position] = task.model_copy(update={"name": f"{task.name}/{position}"})
    return tasks


def _listed_task(family: str, remote: Remote, split: str, index: int, listed: Any) -> Task:
    """Make the task for one row of a split. The row may hold the answer, so only its digest is kept."""
    row = listed if isinstance(listed, dict) else {"task_id": listed}
    reset = {key: row[key] for key in ("task_id", "seed") if key in row}
    reset |= {"split": split, "index": index}
    name = str(row.get("task_id", row.get("id", f"{family}/{split}/{index}")))
    # A row with some text can be recognised in another split. One of mere numbers is known by its position.
    content = {key: value for key, value in row.items() if key not in ("index", "split")}
    has_text = any(isinstance(value, str | list | dict) for value in content.values())
    identity = [family, content if has_text else [row, reset], remote.meaning()]
    changes: dict[str, Any] = {"reset": reset | remote.reset}
    if family == _SERVE:
        changes["dialect"] = "terminal" if row.get("kind") == "terminal" else "own_tools"
    return _make_task(name, str(row.get("family") or family), remote.model_copy(update=changes), identity)


def _seeded_tasks(
    family: str, remote: Remote, seeds: list[int], server_identity: object = None
) -> list[Task]:
    """Make a task for each seed. `server_identity` keeps the digests of different servers apart."""
    if "seed" in remote.reset:
        raise InputError("tasks.openenv: `reset` holds a seed; give seeds as train, dev and held_out instead")
    tasks = []
    for seed in seeds:
        seeded = remote.model_copy(update={"reset": remote.reset | {"seed": seed}})
        identity = [family, server_identity, seeded.meaning()]
        tasks.append(_make_task(f"{family}/{seed}", family, seeded, identity))
    return tasks


def _make_task(name: str, family: str, remote: Remote, identity: object) -> Task:
    """Make a task whose digest is that of `identity`. Its instruction is only known after a reset."""
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    path = Path(f"openenv:{quote(name)}")
    return Task(
        name=name, family=family, digest=digest, instruction="", path=path, kind="openenv", remote=remote
    )
