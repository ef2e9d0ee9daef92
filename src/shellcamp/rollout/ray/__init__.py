"""Run environments on the nodes of a Ray cluster. The agents and the model stay in the driver.

The driver is the process that runs the recipe. Read `cluster.py` first, which places rollouts on nodes.

- In the driver, `pool.py` follows which nodes can be used, `node.py` talks to one of them, and `remote.py`
  stands for one environment there. `actors.py` is the only module that imports Ray.
- On a node, `worker.py` holds the environments, and `node_cache.py` keeps the files that it was sent.
- `bundles.py` packs the files that go between them.
"""
