"""Cut a recipe down for `run --smoke`, which tries the whole setup quickly.

A smoke run has the same processes, model and images, but few tasks and two optimizer steps per stage.
"""

from typing import Any

from shellcamp.recipe import Recipe

_CAPS: dict[str, dict[str, int]] = {
    "agent": {"max_turns": 4},
    "sampling": {"max_tokens": 2048},
    "tasks": {"limit": 4},
    "sft": {"demonstrations": 4, "max_examples": 4},
    "distill": {"tasks": 4, "attempts": 4, "per_task": 1},
    "rl": {"groups": 2, "group_size": 4, "eval_every": 2},
    "eval": {"attempts": 1},
}
"""For each table, the highest value that some of its keys may have."""
# However few examples there are, a batch that holds them all makes each epoch one step.
_TWO_STEPS = {"epochs": 2, "batch": 1024, "warmup": 0}
_FIXED: dict[str, dict[str, Any]] = {
    "sft": _TWO_STEPS,
    # A model this briefly trained may solve nothing, and must take its steps all the same.
    "distill": _TWO_STEPS | {"min_reward": 0, "context_only": ()},
    "rl": {"steps": 2, "warmup": 0, "flat_groups": "keep"},
}
"""For each stage that the recipe has, the values that some of its keys are given."""


def cut_down(recipe: Recipe) -> Recipe:
    """Return the recipe of a smoke run, which starts all that the full run would and ends soon."""
    data = recipe.model_dump()
    data["follows"] = recipe.follows  # `model_dump` leaves this field out.
    data["sandbox"]["options"] = recipe.sandbox.options  # It leaves these out too, as secrets.
    for name, caps in _CAPS.items():
        _cap(data[name], caps)
    named_sets = data["eval"]["sets"].values()
    for named in named_sets:
        _cap(named, _CAPS["tasks"] | _CAPS["eval"])
    for table in (data, data["eval"], *named_sets):
        _cap(table["sampling"], _CAPS["sampling"])
        for agent in (table["agent"], *table["agent"].get("kinds", {}).values()):
            _cap(agent, _CAPS["agent"])
    if data["teacher"]:
        _cap(data["teacher"]["sampling"], _CAPS["sampling"])
    for agent in data["distill"]["agents"].values() if data["distill"] else ():
        _cap(agent, _CAPS["agent"])
    on_policy = data["rl"] and data["rl"]["distill"]
    if on_policy and on_policy["steps"]:  # One step has the teacher, and the other has not.
        on_policy["steps"] = 1
    _cap(data["tasks"]["generate"], {"train": 1, "held_out": 1, "composed": 20, "composed_held_out": 10})
    for name, values in _FIXED.items():
        if data[name]:
            data[name] |= values
    return Recipe.model_validate(data)


def _cap(table: dict[str, Any] | None, caps: dict[str, int]) -> None:
    """Lower the table's values to their caps, in place. A value of None means no limit, so it is lowered."""
    if table is None:
        return
    for key, cap in caps.items():
        if key in table:
            table[key] = cap if table[key] is None else min(table[key], cap)
