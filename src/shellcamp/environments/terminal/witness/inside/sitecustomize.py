"""Start the witness in each Python that the verifier runs. Any version of Python can read this file.

Python imports it by itself, because its folder is on PYTHONPATH. An isolated Python ignores that variable, so
it gets this file as its script, followed by its own arguments.
"""

import os
import sys

FOLDER = "/logs/.witness"

sys.path.insert(0, FOLDER)
try:
    if sys.hexversion >= 0x03080000:  # Audit hooks came with Python 3.8.
        __import__("shellcamp_witness").start()
finally:
    sys.path[:] = [folder for folder in sys.path if folder != FOLDER]

if __name__ == "__main__":
    import runpy

    del sys.argv[0]
    if not sys.flags.isolated:
        sys.path.insert(0, "" if sys.argv[0] == "-m" else os.path.dirname(os.path.realpath(sys.argv[0])))
    sys.audit("shellcamp.run")
    if sys.argv[0] == "-m":
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")
else:
    # The image may have a module of this name too, which this one has hidden.
    this_module = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError:
        sys.modules["sitecustomize"] = this_module
