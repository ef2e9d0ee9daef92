"""What a family of tool tasks is about, and how each tier gets harder."""

import random

from shellcamp.core.seeds import derive_seed

BANDS = ((0.8, 1.0), (0.6, 0.8), (0.4, 0.6), (0.2, 0.4), (0.0, 0.2))
"""The pass rates that each tier may have, ends included."""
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
"""The names are those of the general-agent corpus."""
_SECTORS = (
    *("farming", "fishing", "mining", "energy", "water and waste", "building", "manufacturing", "repair"),
    *("freight", "passenger travel", "warehousing", "retail", "food and drink", "lodging", "events"),
    *("banking", "insurance", "property", "law", "local government", "emergency services", "charity"),
    *("medicine", "animal care", "schools", "research", "libraries and archives", "publishing", "film"),
    *("music and theatre", "sport", "parks", "crafts", "telecoms", "computing", "staffing"),
)


def sector(seed: int, index: int) -> str:
    """Each comes once before any comes again."""
    round_, place = divmod(index, len(_SECTORS))
    return random.Random(derive_seed(seed, "sectors", round_)).sample(_SECTORS, len(_SECTORS))[place]


def methods(seed: int, index: int, tier: int) -> list[str]:
    """Two for each tier above 0. None repeats within a family."""
    order = random.Random(derive_seed(seed, "methods", index)).sample(list(METHODS), len(METHODS))
    return order[2 * tier - 2 : 2 * tier] if tier else []
