"""The learner as FSDP2 ranks, each in a process of its own and perhaps on another machine.

The run's process is the driver. It starts one torchrun for each node, and each torchrun starts that node's
ranks. A rank holds a `Learner` with one shard of the model, and calls its methods as the driver says.

Read `driver.py` first, then `rank.py`. `channel.py` connects the two, and `torchrun.py` starts a node.
"""
