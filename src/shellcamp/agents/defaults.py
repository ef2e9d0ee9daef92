"""Fill into a recipe the defaults that its agents bring with them.

They are written into the recipe's tables, so that a run stores the values that it used, and
`Recipe.agent_for` has only to merge tables.

For instance, the agent `tmax` brings its own `agent.submit` and sampling settings. "Kind" here means a kind
of task, which may have an agent of its own in `agent.kinds`.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

from shellcamp.agents.spec import Defaults, spec_named
from shellcamp.recipe import Recipe, Section
from shellcamp.recipe.agent import EvalSettings, HeldOutSettings

Keys = dict[str, Any]
"""A table of a recipe as it was written, with only the keys that it sets."""
S = TypeVar("S", bound=Section)
E = TypeVar("E", EvalSettings, HeldOutSettings)


def with_agent_defaults(recipe: Recipe) -> Recipe:
    """Return the recipe with its agents' defaults for every key that it does not set itself."""
    defaults = spec_named(recipe.agent.name).defaults
    trained = recipe.agent.model_dump(exclude_unset=True)
    agent = _filled(recipe.agent, defaults.agent)
    agent = agent.overridden(_defaults_of_kinds([trained], evaluating=False))

    evaluation = _filled_evaluation(recipe.eval, [trained])
    sets = {
        name: _filled_evaluation(named, [trained, recipe.eval.agent])
        for name, named in recipe.eval.sets.items()
    }
    evaluation = _with_keys(evaluation, defaults.eval_agent, defaults.eval_sampling)
    changes: dict[str, Any] = {
        "agent": agent,
        "model": _filled(recipe.model, defaults.model),
        "sampling": _filled(recipe.sampling, defaults.sampling),
        "eval": evaluation.model_copy(update={"sets": sets}),
        "rl": _filled(recipe.rl, defaults.rl) if recipe.rl else None,
    }
    if distill := recipe.distill:
        agents = {name: _filled_for_attempts(keys, agent.name) for name, keys in distill.agents.items()}
        changes["distill"] = distill.model_copy(update={"agents": agents}) if agents else distill
    return recipe.model_copy(update=changes)


def with_agent_defaults_if_missing(recipe: Recipe) -> Recipe:
    """Add the defaults to a recipe that was built in Python, and leave a loaded one as it is.

    A loaded recipe may have its `[eval]` tables merged already, and would get their defaults a second time.
    """
    own_keys = spec_named(recipe.agent.name).defaults.agent.keys()
    if own_keys and own_keys <= recipe.agent.model_fields_set:
        return recipe
    return with_agent_defaults(recipe)


def _filled(section: S, defaults: Mapping[str, Any]) -> S:
    """Return the section with the defaults for the keys that it does not set."""
    unset = {key: value for key, value in defaults.items() if key not in section.model_fields_set}
    return section.model_copy(update=unset)


def _filled_for_attempts(keys: Keys, inherited: str) -> Keys:
    """Fill one table of `distill.agents`. `inherited` is the name of the agent in `[agent]`.

    The name is always written out, since a run would store nothing of an empty table.
    """
    name = keys.get("name", inherited)
    own_defaults = {} if name == inherited else spec_named(name).defaults.agent
    return {**own_defaults, **keys, "name": name}


def _with_keys(evaluation: E, agent: Mapping[str, Any], sampling: Mapping[str, Any]) -> E:
    """Put defaults beneath the `agent` and `sampling` tables of `[eval]`, or of one of its sets."""
    changes = {"agent": {**agent, **evaluation.agent}, "sampling": {**sampling, **evaluation.sampling}}
    return evaluation.model_copy(update=changes)


def _filled_evaluation(evaluation: E, above: list[Keys]) -> E:
    """Fill `[eval]` or one of its sets. `above` has the agent tables that this one overrides, in order."""
    tables = [*above, evaluation.agent]
    kinds = _defaults_of_kinds(tables, evaluating=True).get("kinds", {})
    if kinds:
        own = evaluation.agent.get("kinds", {})
        merged = own | {kind: keys | own.get(kind, {}) for kind, keys in kinds.items()}
        evaluation = evaluation.model_copy(update={"agent": evaluation.agent | {"kinds": merged}})
    inherited = _merged(above).get("name")
    if evaluation.agent.get("name", inherited) == inherited:
        return evaluation
    # Another agent is evaluated than was trained, so it starts from its own defaults.
    defaults = spec_named(evaluation.agent["name"]).defaults
    sampling = {**defaults.sampling, **defaults.eval_sampling}
    return _with_keys(evaluation, _agent_keys(defaults, evaluating=True), sampling)


def _defaults_of_kinds(tables: list[Keys], *, evaluating: bool) -> Keys:
    """Return a `kinds` table with the defaults of each kind of task that has an agent of its own.

    `tables` are agent tables that override each other, in order. A key that they set keeps its value.
    """
    common = _merged(tables)
    kinds_tables = [table.get("kinds", {}) for table in tables]
    kinds = {}
    for kind in _merged(kinds_tables):
        given = common | _merged([table.get(kind, {}) for table in kinds_tables])
        if given.get("name") == common.get("name"):
            continue
        if defaults := _agent_keys(spec_named(given["name"]).defaults, evaluating=evaluating):
            kinds[kind] = {key: given.get(key, value) for key, value in defaults.items()}
    return {"kinds": kinds} if kinds else {}


def _agent_keys(defaults: Defaults, *, evaluating: bool) -> Keys:
    """Return an agent's defaults for `[agent]`, in training or in evaluation."""
    return {**defaults.agent, **defaults.eval_agent} if evaluating else dict(defaults.agent)


def _merged(tables: list[Keys]) -> Keys:
    """Merge the top level of the tables. A later one overrides an earlier one."""
    merged: Keys = {}
    for table in tables:
        merged |= table
    return merged
