"""Work on whole sets of tasks.

Three modules are a command each: `splitting.py`, which uses `duplicates.py`, `overlap.py` and
`calibration.py`. Read `copies.py` first, since all three write their result through it. `trainable.py`
decides which tasks a run may train on.
"""
