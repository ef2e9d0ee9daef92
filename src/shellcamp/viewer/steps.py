"""The optimizer steps of a training stage: their metrics, the groups that they took, and links to those.

A group is RL's set of attempts at one task, and has a number. It is flat if all its rewards are equal.
"""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.store.documents import read_document
from shellcamp.viewer.markup import Html, Node, h, quiet
from shellcamp.viewer.pages import PageRequest, fragment
from shellcamp.viewer.site import METRICS, Site

Metrics = Sequence[dict[str, float | None]]
"""The numbers that a stage logged, with a dictionary for each step. None stands for NaN and the like."""
GROUPS_TITLE = "Groups"
"""The title of the section of a stage's page that lists its groups."""
_BATCHES = "batches.json"


def read_metrics(site: Site, stage: Path) -> Metrics:
    """Read a stage's metrics in the order of its steps. A half-written or damaged line is left out."""
    file = stage / METRICS
    if not site.has_file(file):
        return []
    by_step = {}
    for line in file.read_bytes().splitlines():
        with suppress(ValueError, KeyError, TypeError, AttributeError, OverflowError):
            numbers = _numbers_in(json.loads(line))
            step = numbers["step"]
            if step is not None:
                by_step[step] = numbers
    return [by_step[step] for step in sorted(by_step)]


def _numbers_in(logged: dict[str, object]) -> dict[str, float | None]:
    """Keep the numbers of one step's metrics, and add the share of its groups that were flat."""
    numbers = {
        key: float(value) if value is not None and math.isfinite(value) else None
        for key, value in logged.items()
        if key != "format" and isinstance(value, int | float | None)
    }
    groups, flat_groups = numbers.get("groups"), numbers.get("flat_groups")
    if groups and flat_groups is not None:
        numbers["flat_share"] = flat_groups / groups
    return numbers


def groups_by_step(site: Site, stage: Path) -> dict[int, Sequence[int]]:
    """Return the numbers of the groups that each finished step of RL took.

    If the sampler may lag behind the learner, a step takes whichever groups have ended, and the stage lists
    them in a file. Otherwise a step's metrics give its first group and how many it took. Runs of earlier
    releases have no such file even with a lag, and there a step took every (lag + 1)th group.
    """
    stride = 1
    with suppress(InputError, OSError):  # The run's page says that run.json is damaged.
        stride += site.manifest(stage.parent).settings.get("rl.lag", 0)
    listed = _listed_groups(site, stage)
    groups: dict[int, Sequence[int]] = {}
    for metrics in read_metrics(site, stage):
        step = int(metrics["step"] or 0)
        first, count = metrics.get("first_group"), metrics.get("groups")
        if step in listed:
            groups[step] = listed[step]
        elif first is not None and count:
            groups[step] = range(int(first), int(first + stride * count), stride)
    return groups


def step_address(request: PageRequest, stage: Path, step: int) -> str:
    """Return the address of the list of a step's groups."""
    return request.url("", stage, step=step) + fragment(GROUPS_TITLE)


def step_link(request: PageRequest, text: Node, step: int) -> Html:
    """Make a link to the groups of one step of the request's stage."""
    return h("a", text, href=step_address(request, request.folder, step))


def link_to_step_of(request: PageRequest, group: int) -> Html:
    """Name the step that took a group of the request's stage, with a link to all the groups of that step."""
    for step, groups in groups_by_step(request.site, request.folder).items():
        if group in groups:
            return step_link(request, f"Taken by step {step}", step)
    return quiet("No finished step has taken this group.")


def _listed_groups(site: Site, stage: Path) -> dict[int, list[int]]:
    if not site.has_file(stage / _BATCHES):
        return {}
    taken = read_document(stage / _BATCHES)["taken"]
    return {step: batch["positions"] for step, batch in enumerate(taken, 1) if batch.get("positions")}
