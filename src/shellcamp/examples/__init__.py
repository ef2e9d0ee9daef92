"""`shellcamp examples`: run the newest examples of a folder, remember how they did, and propose patches.

An example is a script or a recipe that is meant to be run by itself. Read `round.py` first. The user's own
examples run on the host (`running.py`). A version that a model has patched (`improving.py`) runs only in a
sandbox (`patch_sandbox.py`), and is left as a diff for the user to review.
"""
