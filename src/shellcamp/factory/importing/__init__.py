"""Turn outside data into tasks, and keep only those that are proved sound by running them.

Read `command.py` first, which works through a raw set of `tasks/raw_sets.py`. `proof.py` has what the proofs
of both kinds of row share.

- `pairs.py` proves a pair of a request and a command. `placeholders.py` makes the pair concrete, `syntax.py`
  reads its command, and `agreement.py` compares that with the request. `fixture.py`, `trees.py` and
  `samples.py` make the files that it acts on, and `wrong_commands.py` writes the commands that must fail.
- `answers.py` proves one of AgentBench's training rows.
"""
