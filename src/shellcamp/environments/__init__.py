"""Environments: what a task becomes while it is played, with its tools, its sandbox and its grading.

Read `kind.py` first. Each kind of task has a folder with its reader and its environment: `terminal/`,
`tools/`, `question/` and `openenv/` (tasks on a server that speaks the OpenEnv protocol). `maker.py` builds
the images and makes an environment for each rollout. `session/` and `program/` run an agent's Python cells
(pieces of code, as in a notebook) and an outside agent's program in a sandbox.
"""
