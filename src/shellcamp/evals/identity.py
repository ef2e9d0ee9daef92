"""What identifies an evaluation or a run: its settings, its model's weights and the user's own code.

A folder stores these in its manifest, and does not resume if they change in a way that would mix results.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from shellcamp.agents.command import with_digest
from shellcamp.core.addresses import public_url
from shellcamp.core.own_code import source_digest
from shellcamp.core.plugins import load_object
from shellcamp.core.task import Task
from shellcamp.recipe import Recipe
from shellcamp.recipe.keys import code_references, find_setting, flatten
from shellcamp.recipe.section import Flag
from shellcamp.store.folder import WEIGHTS
from shellcamp.store.lineage import weights_digest
from shellcamp.store.runs import (
    MANIFEST,
    read_manifest,
)

EVAL_SECTIONS = {name for name in Recipe.model_fields if find_setting(name).has(Flag.EVALUATED)}
"""The parts of a recipe that can decide the score of an evaluation."""


def stored_settings(recipe: Recipe, sections: set[str] | None = None) -> dict[str, Any]:
    """Return the settings as a folder stores them: by dotted keys, with digests and without credentials.

    `sections` names the parts of the recipe to include, such as `{"agent", "eval"}`. By default all are.
    """
    settings = flatten(recipe.model_dump(mode="json", include=sections))
    for key, value in settings.items():
        setting = find_setting(key)
        if setting.has(Flag.FILES):
            settings[key] = list(map(with_digest, value))
        # In a free table, such as `model.extra_body`, only its name shows that an entry is a URL.
        elif isinstance(value, str) and (setting.has(Flag.URL) or key.endswith("_url")):
            settings[key] = public_url(value)
    if recipe.sandbox.is_on_harbor and "sandbox.backend" in settings:
        options = json.dumps(recipe.sandbox.options, sort_keys=True, default=str)
        settings["sandbox.options"] = _secret_digest(options)
    return settings


@cache
def _secret_digest(text: str) -> str:
    """Digest text that may hold a password. The hash is slow, so that guessing the text is costly."""
    return "digest " + hashlib.pbkdf2_hmac("sha256", text.encode(), b"shellcamp", 100_000, 8).hex()


def evaluation_settings(recipe: Recipe) -> dict[str, Any]:
    """Return the settings that an evaluation stores. Of `[tasks]` only the tiers count, if they are set."""
    tiers = {"tasks.tiers": list(recipe.tasks.tiers)} if recipe.tasks.tiers else {}
    return stored_settings(recipe, EVAL_SECTIONS) | tiers


def own_code_digests(recipe: Recipe, sections: set[str] | None = None) -> dict[str, str]:
    """Return a digest of the source code behind each `module:attribute` setting, by the setting's key.

    The code is imported, so a wrong name is refused here. `sections` is as for `stored_settings`.
    """
    digests = {}
    for key, references in code_references(recipe, sections).items():
        for reference in references:
            load_object(key, reference)
        digests[key] = "".join(map(source_digest, references))
    return digests


def model_identity(name: str, *, local: bool = True) -> dict[str, str]:
    """Return the settings that identify a local model's folder: its full path and a digest of its weights.

    With these stored, new weights in the same place cannot mix with old results. The result is empty for a
    hub name, and without `local`, which is false for a model on a chat server.
    """
    folder = Path(name).expanduser()
    if not (local and name and folder.is_dir()):
        return {}
    return {"model.name": str(folder.resolve()), WEIGHTS: weights_digest(folder)}


def default_folder(source: Path, tasks: Sequence[Task], recipe: Recipe, identity: dict[str, str]) -> Path:
    """Return the folder for an evaluation that was given no `--out`.

    Its name holds a hash of the tasks and of all settings that decide the results. So the same evaluation
    resumes, and a different one gets another folder. Settings at their defaults are left out, so that a new
    key of the recipe renames no folder.

    `source` is where the `tasks` were read from, and `identity` is what `model_identity` returned.
    """
    defaults = evaluation_settings(Recipe())
    fixed = {}
    for key, value in (evaluation_settings(recipe) | identity).items():
        # The address counts too, since two servers may give one name to different models.
        counts = find_setting(key).is_fixed() or key == "model.base_url"
        if counts and (key, value) not in defaults.items():
            fixed[key] = value
    contents = [(task.name, task.digest) for task in tasks]
    digest = hashlib.sha256(repr((sorted(fixed.items()), contents)).encode())
    name = re.sub(r"[^\w.-]+", "-", f"{source.resolve().name}-{recipe.agent.name}")
    folder = Path("runs", f"eval-{name[:80]}-{digest.hexdigest()[:8]}")
    sources = own_code_digests(recipe, EVAL_SECTIONS)
    if (folder / MANIFEST).exists() and read_manifest(folder).sources not in ({}, sources):
        # The user's code was edited, and each version of it gets a folder of its own.
        digest.update(repr(sorted(sources.items())).encode())
        return folder.with_name(f"{folder.name}-{digest.hexdigest()[:8]}")
    return folder
