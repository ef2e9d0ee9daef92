"""`shellcamp do` has a model work on the user's folder in a sandbox, and applies the changes on request.

Read `job.py` first, which runs the agent on a throwaway layer over the folder. `settings.py` finds the model
and its prompt. `changes.py` compares the layer with the folder, `diffs.py` describes the differences, and
`apply.py` makes them in the folder. They reach files only through `tree.py`, which follows no link.
"""
