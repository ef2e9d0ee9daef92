"""The web pages of `shellcamp view` and `report --html`. They show runs and campaigns, and change nothing.

A campaign is the series of training trials that `shellcamp loop` runs.

Start with `routes.py`, which leads from an address to the function that makes its page. Pages read through
`site.py`, and are built from the parts in `markup.py`, `pages.py` and `charts.py`. `server.py` serves them,
and `single_file.py` writes them into one file.
"""
