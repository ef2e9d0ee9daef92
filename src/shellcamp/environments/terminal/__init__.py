"""The kind `terminal`: a shell in a sandbox, graded by the task's own tests. Its format is Harbor's.

Read `environment.py`, the agent's side, and then `grading.py`, which decides the verdict and who is to blame
if there is none. The other modules serve those two:

    schema.py, reader.py          read task.toml and the task's folder
    opener.py                     holds what the rollouts of a run share
    setup.py                      starts sandboxes, and prepares them for each step
    verifier.py, artifacts.py     run the tests, and carry files to a separate verifier
    effects.py                    grades a task that has reference commands and no tests
    tampering.py, provenance.py   find written files that would take over the tests
    witness/                      watches the tests while they run
    downloads.py, offline/        recognise a verifier's failed downloads, and prepare downloads ahead

Harbor is a framework for agent benchmarks. A step is one instruction of a task, and its verifier is the
script that runs its tests. Artifacts are the files that a task asks to have collected.
"""
