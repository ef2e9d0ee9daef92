"""The renderers, which turn messages into a model's token ids and back.

Read `choice.py` first. It picks `family.py` for a model that the `renderers` package knows, and otherwise
`template.py`, which works with any chat template. `retention.py` wraps either one, and `escaping.py` keeps
text from being read as control tokens.
"""
