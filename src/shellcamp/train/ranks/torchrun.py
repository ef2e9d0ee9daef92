"""The program that starts the ranks of one node: torchrun, with its own rendezvous kept on loopback.

Each node's torchrun knows only of that node. The ranks of all nodes meet at the driver's store instead.
"""

import sys

from torch.distributed import run

from shellcamp.train.ranks.channel import serve_store

if __name__ == "__main__":
    store = serve_store("127.0.0.1")  # torchrun takes up a store that its process has on the same port.
    run.main(["--master-addr=127.0.0.1", f"--master-port={store.port}", *sys.argv[1:]])
