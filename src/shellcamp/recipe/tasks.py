"""The recipe's table `[tasks]`: which tasks are trained and evaluated on.

A family is a group of variants of one problem, and a tier is a level of difficulty. The curriculum is
shellcamp's own generator of tasks. OpenEnv is a protocol for environments that run as servers. `section.py`
explains the fields' annotations.
"""

import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
)

from shellcamp.core.openenv import EpisodeSettings, server_url
from shellcamp.recipe.section import (
    SAME_TASKS,
    AnyCase,
    Count,
    Flag,
    MayChange,
    Milestone,
    Names,
    OnlyWith,
    Section,
)

AuditStatus = Literal["sound", "needs_repair", "unproven", "blocked"]
Statuses = Annotated[
    tuple[Annotated[Literal[AuditStatus, "unaudited"], AnyCase], ...],
    BeforeValidator(lambda value: value.replace(",", " ").split() if isinstance(value, str) else value),
]


_NUMBER_OR_RANGE = re.compile(r"(?P<first>\d{1,3})(?:-(?P<last>\d{1,3}))?")


def _as_list_of_tiers(value: Any) -> Any:
    """Turn a number, or text such as "0, 2-4", into a list."""
    if isinstance(value, int):
        return [value]
    if not isinstance(value, str):
        return value
    tiers: list[int] = []
    for word in value.replace(",", " ").split():
        match = _NUMBER_OR_RANGE.fullmatch(word)
        span = range(int(match["first"]), int(match["last"] or match["first"]) + 1) if match else None
        if not span:
            raise ValueError("give tiers as numbers or ranges, such as 0,2-4")
        tiers += span
    return tiers


Tiers = Annotated[
    tuple[Count, ...],
    BeforeValidator(_as_list_of_tiers),
    AfterValidator(lambda tiers: tuple(sorted(set(tiers)))),
]


_WITHOUT_TRAINING_TASKS = OnlyWith("a recipe without `tasks.train`", lambda recipe: not recipe.tasks.train)
_WITHOUT_HELD_OUT_TASKS = OnlyWith(
    "`tasks.generate.unseen`, or a recipe without `tasks.held_out`",
    lambda recipe: not recipe.tasks.held_out or (recipe.tasks.generate and recipe.tasks.generate.unseen),
)
_WITH_COMPOSED_TASKS = OnlyWith(
    "`tasks.generate.composed` or `tasks.generate.composed_held_out`",
    lambda recipe: (plan := recipe.tasks.generate) and (plan.composed or plan.composed_held_out),
)
_DRAWN_BY_WEIGHT = OnlyWith(
    "`[rl]` or `sft.demonstrations`", lambda recipe: recipe.rl or (recipe.sft and recipe.sft.demonstrations)
)
# Only `run` refuses these keys without `rl.eval_every`, since a campaign also reads them, for its development
# tasks.
_WITH_EVALUATIONS_IN_RL = OnlyWith(
    "`rl.eval_every`", lambda recipe: recipe.rl and recipe.rl.eval_every, "for_run"
)


class CurriculumSettings(Section):
    """Tasks from the built-in curriculum."""

    train: Annotated[Count, Flag.MAY_VARY, _WITHOUT_TRAINING_TASKS] = 40
    """The number of training tasks of each family."""
    held_out: Count = 8
    """The number of held-out tasks of each family. It defaults to 0 in a recipe that has `[eval.sets]`."""
    split: Annotated[Literal["dev", "test"], AnyCase, _WITHOUT_HELD_OUT_TASKS] = "test"
    """The split from which the held-out tasks come: `test`, or `dev` while you tune."""
    kinds: tuple[Annotated[Literal["terminal", "tools", "question"], AnyCase], ...] = ()
    """Any of `terminal`, `tools` and `question`. All families of each are taken, unless `families` names
    some of that kind. By default the kind is `terminal`."""
    families: Annotated[tuple[str, ...], Flag.MAY_VARY] = ()
    """The families to use. By default all are used."""
    unseen: tuple[str, ...] = ()
    """Families that are evaluated apart, and never trained on."""
    composed: Annotated[Count, Field(le=100_000), Flag.MAY_VARY, _WITHOUT_TRAINING_TASKS] = 0
    """The number of composed training tasks in all, at most 100,000. They come on top of the families'
    tasks, which `train = 0` turns off. See docs/curriculum.md#in-a-recipe."""
    composed_held_out: Annotated[Count, Field(le=100_000)] = 0
    """The number of composed held-out tasks in all. Training lacks their wording or their composition."""
    sorts: Annotated[dict[str, NonNegativeFloat], _WITH_COMPOSED_TASKS] = {}
    """A table of weights for sorts of composed task, such as `{ job = 0 }`. The others keep their own."""


class MixedSet(Section):
    """One of several sets of training tasks."""

    path: Annotated[str, SAME_TASKS, Flag.PATH, Flag.SHAPES_TRAINING]
    """The set's folder of tasks, question file or benchmark, or outside data to import.
    See docs/curriculum.md."""
    limit: Annotated[PositiveInt | None, SAME_TASKS, Flag.SHAPES_TRAINING] = None
    """The most tasks to take from this set, or to import for it. `tasks.limit` applies as well."""
    weight: Annotated[PositiveFloat, MayChange(until=Milestone.TRAINING_ROLLOUT), _DRAWN_BY_WEIGHT] = 1
    """The set's share of SFT's demonstrations and of RL's groups, beside the weight 1 of `tasks.train`.
    `[distill]` spreads its tasks over the families of all sets, whatever the weights."""


def _as_text(value: Any) -> Any:
    """Write a seed, or a list of seeds, as text."""
    if isinstance(value, list):
        return ",".join(map(str, value))
    return str(value) if type(value) is int else value


ServerUrl = Annotated[str, AfterValidator(lambda url: url and server_url(url))]
SeedsOrSplit = Annotated[str, BeforeValidator(_as_text)]


class OpenEnvFamily(Section):
    """One family of an OpenEnv server's tasks. It has a task for each seed of a set."""

    url: ServerUrl = ""
    """The family's own server, in place of `tasks.openenv.url`."""
    reset: dict[str, JsonValue] = {}
    """A table of the family's own arguments for `reset`."""
    expect: dict[str, str] = {}
    """A table of text that fields must contain after one of the family's resets."""


class OpenEnvSettings(EpisodeSettings, Section):
    """The tasks of OpenEnv servers, and how they are played."""

    url: ServerUrl = ""
    """The server's address. It takes no user, query or fragment."""
    train: Annotated[SeedsOrSplit, Flag.MAY_VARY, Flag.SHAPES_TRAINING] = ""
    """The training tasks: at most 100,000 seeds, such as `"0-99,150"`, or a split's name. By default they
    are the server's split, or else `1000-1999`."""
    dev: Annotated[SeedsOrSplit, _WITH_EVALUATIONS_IN_RL] = ""
    """The development tasks, as seeds or a split's name. By default they are the server's split, or else
    `500-519`."""
    held_out: SeedsOrSplit = ""
    """The held-out tasks, as seeds or a split's name. By default they are the server's split, or else
    `0-19`."""
    families: dict[str, OpenEnvFamily] = {}
    """Families of tasks by name, each of which has every seed. With families, `--dry-run` needs no server,
    unless `reset` has a `task_id`."""

    @property
    def has_servers(self) -> bool:
        """Whether the table names servers of its own, and does not only say how tasks are played."""
        return bool(self.url or self.families)


class Selection(NamedTuple):
    """The settings by which a command chooses among the tasks that it is given. See `Recipe.selection`."""

    select: tuple[str, ...] = ()
    tiers: tuple[int, ...] = ()
    limit: int | None = None
    seed: int = 0


EVERY_TASK = Selection()


class TaskSettings(Section):
    """The sets of tasks, and the choice among their tasks."""

    train: Annotated[str, SAME_TASKS, Flag.PATH, Flag.MAY_VARY, Flag.SHAPES_TRAINING] = ""
    """The training tasks: a folder, a question file or a benchmark."""
    mix: Annotated[dict[str, MixedSet], Flag.MAY_VARY] = {}
    """Further training sets by name, whose tasks are named `NAME/TASK`.
    See docs/training.md#the-order-of-tasks."""
    dev: Annotated[str, MayChange(until=Milestone.RL_ROLLOUT), Flag.PATH, _WITH_EVALUATIONS_IN_RL] = ""
    """The tasks on which RL chooses its best checkpoint. See docs/training.md#keeping-the-best-checkpoint."""
    held_out: Annotated[str, SAME_TASKS, Flag.PATH] = ""
    """The tasks on which each stage is evaluated and gated: a folder, a question file or a benchmark."""
    held_out_share: Annotated[float, Field(ge=0, lt=1)] = 0
    """The share of the families of `tasks.train` that are evaluated, and never trained on.
    See docs/tasks.md#tiers-and-held-out-families."""
    tiers: Tiers = ()
    """The tiers to take from each set, such as `[0, 1]`. By default all are taken."""
    train_tiers: Annotated[
        Tiers, MayChange(until=Milestone.TRAINING_ROLLOUT), Flag.MAY_VARY, Flag.CHOOSES_FOR_RUN
    ] = ()
    """The tiers to take from the training sets alone, so that scores stay comparable. By default all are
    taken."""
    audit: Annotated[Statuses, SAME_TASKS, Flag.MAY_VARY, Flag.SHAPES_TRAINING, Flag.CHOOSES_FOR_RUN] = ()
    """The audit statuses to train on, such as `["sound"]`. By default they are all but `needs_repair`.
    See docs/tasks.md#selecting-by-audit."""
    select: Names = ()
    """Globs of the names of the tasks to take from each set. By default all are taken.
    See docs/tasks.md#by-name-and-number."""
    limit: PositiveInt | None = None
    """The most tasks to take from each set, spread over its families."""
    generate: Annotated[CurriculumSettings | None, Flag.CHOOSES_FOR_RUN] = None
    """A table that generates curriculum tasks for each set that has no path.
    See docs/tasks.md#the-built-in-curriculum."""
    openenv: Annotated[OpenEnvSettings | None, SAME_TASKS] = None
    """A table that takes each set without a path from OpenEnv servers, and says how their tasks are played.
    See docs/task-kinds.md#tasks."""
