"""Sample from vLLM servers, and keep their weights in step with a learner.

vLLM runs as separate programs that are reached over HTTP, so nothing here imports it. Read `policy.py` first.
It has a `Fleet` (`fleet.py`) of servers (`server.py`, `launch.py`), sends them weights (`transfer.py`), and
checks that those arrived (`probe.py`). Rollouts sample through `sampler.py`.

`checks.py` and `installs.py` serve dry runs, so neither they, what they import, nor this file may import
torch.
"""
