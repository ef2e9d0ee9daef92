"""Find tasks, choose among them, and keep held-out tasks out of training.

Read `discover.py` first, which turns a TASKS argument into tasks, and then `selection.py`.

- `benchmarks.py`, `checkouts.py` and `git.py` fetch a benchmark by its name.
- `conversion.py`, `agentbench.py`, `alfa.py` and `terminal_bench.py` turn other formats into terminal tasks.
- `raw_sets.py` reads outside data that `factory/importing/` has to prove before it counts as tasks.
- `split.py`, `comparison.py`, `paraphrases.py`, `held_out.py`, `canaries.py` and `sft_data.py` keep training
  and tests apart.
"""
