"""`shellcamp examples`: run the newest examples of a folder, remember how they did, and propose patches.

Read `round.py` first. The user's own examples run on the host (`running.py`). What a model makes of them
(`improving.py`) runs only in a sandbox (`patch_sandbox.py`), and is left as a diff for the user to review.
"""
