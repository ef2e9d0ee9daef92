"""Read and write the labels that Repo2RLEnv keeps in a task's `[metadata.repo2env]`.

Read `labels.py` first, which says what a label is. `command.py` writes labels into task.toml files.
"""
