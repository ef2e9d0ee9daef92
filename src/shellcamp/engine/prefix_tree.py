"""The sampler's prefix cache: a tree of tokens, each with a slot in a pool. No tensors here."""

from collections import deque
from collections.abc import Iterable

import numpy as np

from shellcamp.engine.attention import Slots


class Node:
    __slots__ = ("children", "computed", "parent", "slot", "token")

    def __init__(self, parent: "Node | None" = None, token: int = -1, slot: int = -1) -> None:
        self.parent, self.token, self.slot = parent, token, slot
        self.children: dict[int, Node] = {}
        self.computed = parent is None


class Branch:
    """One request's way down the tree."""

    def __init__(self, root: Node, capacity: int) -> None:
        self.tip = root
        self.tokens: list[int] = []
        self.slots: Slots = np.empty(capacity, np.int64)

    def uncomputed(self) -> list[tuple[int, Node]]:
        """The nodes at the end that the model has not seen, with their positions, in order."""
        nodes, node = [], self.tip
        while not node.computed and node.parent:
            nodes.append(node)
            node = node.parent
        return list(enumerate(reversed(nodes), len(self.tokens) - len(nodes)))


class PrefixTree:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._root = Node()
        self._nodes: dict[int, Node] = {}
        self._free = list(range(capacity - 1, -1, -1))
        self._open: set[Branch] = set()
        self._recent: deque[Node] = deque(maxlen=4096)
        self._reserved = 0

    def open(self, prompt: Iterable[int], longest: int) -> Branch | None:
        """None if the pool could not hold the branch at its longest beside the open ones."""
        if self._reserved + longest > self.capacity:
            return None
        self._reserved += longest
        branch = Branch(self._root, longest)
        self._open.add(branch)
        for token in prompt:
            self.grow(branch, token)
        return branch

    def grow(self, branch: Branch, token: int) -> None:
        node = branch.tip.children.get(token)
        if node is None:
            if not self._free:
                self._evict()
            node = branch.tip.children[token] = Node(branch.tip, token, self._free.pop())
            self._nodes[node.slot] = node
        branch.slots[len(branch.tokens)] = node.slot
        branch.tokens.append(token)
        branch.tip = node

    def close(self, branch: Branch) -> None:
        self._open.remove(branch)
        self._reserved -= len(branch.slots)
        self._recent.append(branch.tip)

    def invalidate(self) -> None:
        """New branches start from an empty tree. Open ones finish on the old."""
        self._root = Node()
        self._recent.clear()
        self._evict()

    def _evict(self) -> None:
        """Keep the open branches, then the latest closed ones in up to half of the remaining room."""
        kept: set[int] = set()

        def unkept(node: Node) -> list[int]:
            slots = []
            while node.parent and node.slot not in kept:
                slots.append(node.slot)
                node = node.parent
            return slots

        for branch in self._open:
            kept.update(unkept(branch.tip))
        limit = (len(kept) + self.capacity) // 2
        recent, self._recent = self._recent, deque(maxlen=self._recent.maxlen)
        for tip in reversed(recent):
            if len(kept) + len(slots := unkept(tip)) > limit:
                break
            kept.update(slots)
            self._recent.appendleft(tip)
        for slot in self._nodes.keys() - kept:
            node = self._nodes.pop(slot)
            assert node.parent
            del node.parent.children[node.token]
            self._free.append(slot)
        self._free.sort(reverse=True)  # Low slots first, so that unused memory stays untouched.
