"""Draw what a family of tool tasks is about, and the ways in which each of its tiers gets harder.

A family is a series of tasks on one subject, and its tiers are those tasks, from the easiest, tier 0,
upwards. A tier's band is the range in which a model's pass rate on it must lie.
"""

import random

from shellcamp.core.seeds import derive_seed

Band = tuple[float, float]
"""The lowest and the highest pass rate that a tier may have, both included."""
BANDS = ((0.8, 1.0), (0.6, 0.8), (0.4, 0.6), (0.2, 0.4), (0.0, 0.2))
"""The default band of each tier, from tier 0 upwards."""
METHODS = {
    "ambiguity_resolution": "the request fits several records, and only a lookup tells which is meant",
    "conditional_rules": "what has to be done depends on what the solver finds, by if-then rules",
    "cross_entity_coupling": "one choice limits another, as by a shared budget or a ban on repeats",
    "larger_db": "hundreds of records, many of which nearly fit, so that the solver has to search",
    "multi_step_reasoning": "a longer chain, in which each call needs the result of an earlier one",
    "noisy_instructions": "the request has typing errors, asides and details that do not matter",
    "schema_extension": "new kinds of record, related to the old ones, which the request involves",
    "stricter_thresholds": "tighter limits on numbers, which leave few valid choices",
    "tool_proliferation": "more tools, some of which look useful and are not",
}
"""The ways to make a task harder, as the model is told them.

The names are those of general-agent, a published set of tool tasks (see docs/results.md).
"""
_METHODS_PER_TIER = 2
_SECTORS = (
    *("farming", "fishing", "mining", "energy", "water and waste", "building", "manufacturing", "repair"),
    *("freight", "passenger travel", "warehousing", "retail", "food and drink", "lodging", "events"),
    *("banking", "insurance", "property", "law", "local government", "emergency services", "charity"),
    *("medicine", "animal care", "schools", "research", "libraries and archives", "publishing", "film"),
    *("music and theatre", "sport", "parks", "crafts", "telecoms", "computing", "staffing"),
)


def sector(seed: int, index: int) -> str:
    """Return the sector of the family with this index. Every sector comes once before any comes again."""
    cycle, position = divmod(index, len(_SECTORS))
    shuffled = random.Random(derive_seed(seed, "sectors", cycle)).sample(_SECTORS, len(_SECTORS))
    return shuffled[position]


def methods(seed: int, index: int, tier: int) -> list[str]:
    """Return the methods by which a tier is harder than the one before. A family uses none twice."""
    if tier == 0:
        return []
    shuffled = random.Random(derive_seed(seed, "methods", index)).sample(list(METHODS), len(METHODS))
    return shuffled[_METHODS_PER_TIER * (tier - 1) : _METHODS_PER_TIER * tier]


def format_band(band: Band) -> str:
    """Spell out a band for the model, as in "60% to 80%"."""
    low, high = band
    return f"{low:.0%} to {high:.0%}"
