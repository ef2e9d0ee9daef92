"""The kind `question`: the agent gives an answer, which is compared with the true one on the host.

Read `reader.py` first. It makes a task of each row that `rows.py` reads, with the help of `choices.py` and
`files.py`. `environment.py` takes the answer, and `matching.py` decides whether it is right.
"""
