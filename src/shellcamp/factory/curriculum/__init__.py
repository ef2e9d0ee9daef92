"""The built-in curriculum: seeded families of small tasks, in three tiers of difficulty.

A family is a function that draws one case at random, and the family's name is the function's. Read
`generate.py` first, and then `case.py`. The terminal families are in `one_command.py`, `look_first.py` and
`several_steps.py`, and the other kinds in `tool_use.py` and `questions.py`. `composed/` makes far more
varied terminal tasks, out of operations and wordings that are kept as data.

A seed always gives the same tasks. Any change to a family's wording, or to the order of its random draws,
changes its tasks and their digests.
"""
