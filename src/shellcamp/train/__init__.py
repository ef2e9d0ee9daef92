"""Train a model: SFT (`sft.py`), distillation (`distill.py`) and RL (`rl.py`).

Read `rl.py` first. An RL step collects groups of rollouts (`groups.py`), turns them into weighted examples
(`update.py`, `examples.py`), and gives those to a trainer (`trainer.py`). Behind the trainer is the learner
(`learner.py`), in this process or as several ranks (`ranks/`). It packs the examples (`packing.py`), computes
the loss and its gradient (`objective.py`, `losses/`), and steps the optimizer (`optimizer.py`).

Distillation and RL can both learn from a teacher (`teacher.py`), which may be shown a hint (`hints.py`).

Dry runs and exports use `examples.py`, `losses/`, `order.py` and `rewards.py` where torch is not installed,
so neither those nor this file may import it.
"""
