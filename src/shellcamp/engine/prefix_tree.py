"""The bookkeeping of the sampler's prefix cache. The tensors themselves are in `decoders.py`.

A paged cache shares blocks of tokens. This one is a trie with a node for each single token, so requests share
everything up to the very token at which they differ, even while they are being sampled. Each node owns one
slot of the cache's pool, which holds that token's keys and values.
"""

from collections import deque
from collections.abc import Iterable

import numpy as np

from shellcamp.engine.attention import Slots

_RECENT_BRANCHES = 4096
"""The most closed branches that are remembered, so that an eviction can spare their tokens."""


class TokenNode:
    """One token after one particular prefix. It is `computed` once its slot holds its keys and values."""

    __slots__ = ("children", "computed", "parent", "slot", "token")

    def __init__(self, parent: "TokenNode | None" = None, token: int = -1, slot: int = -1) -> None:
        self.parent = parent
        self.token = token
        self.slot = slot
        self.children: dict[int, TokenNode] = {}
        self.computed = parent is None  # The root stands for no token.


class Branch:
    """The path of one request from the root of the tree to its last token, the `tip`."""

    def __init__(self, root: TokenNode, max_length: int) -> None:
        self.tip = root
        self.tokens: list[int] = []
        self.slots: Slots = np.empty(max_length, np.int64)
        """The slot of each token. The entries beyond the present tokens mean nothing yet."""

    def uncomputed(self) -> list[tuple[int, TokenNode]]:
        """Return the nodes at the end that the model has not seen, in order, each with its position."""
        nodes = []
        node = self.tip
        while not node.computed and node.parent:
            nodes.append(node)
            node = node.parent
        return list(enumerate(reversed(nodes), len(self.tokens) - len(nodes)))


class PrefixTree:
    """Gives each distinct prefix one of `capacity` slots, and evicts old prefixes when no slot is free.

    An open branch reserves room for its greatest length as if it shared nothing, so it is never preempted.
    Only the first `idle_capacity` slots are used until the open branches really need more, so that the memory
    of the others stays untouched.
    """

    def __init__(self, capacity: int, idle_capacity: int) -> None:
        self.capacity = capacity
        self._usable_slots = min(capacity, idle_capacity)
        self._root = TokenNode()
        self._nodes: dict[int, TokenNode] = {}  # The keys are slots.
        self._free_slots = list(range(self._usable_slots - 1, -1, -1))
        self._open: set[Branch] = set()
        self._closed_tips: deque[TokenNode] = deque(maxlen=_RECENT_BRANCHES)
        self._reserved = 0

    def open(self, prompt: Iterable[int], max_length: int) -> Branch | None:
        """Start a branch, or return None if the pool could not hold it in full beside the open ones."""
        if self._reserved + max_length > self.capacity:
            return None
        self._reserved += max_length
        branch = Branch(self._root, max_length)
        self._open.add(branch)
        for token in prompt:
            self.grow(branch, token)
        return branch

    def grow(self, branch: Branch, token: int) -> None:
        """Add a token to a branch. If another branch has gone the same way, its node is shared."""
        node = branch.tip.children.get(token)
        if node is None:
            if not self._free_slots:
                self._evict()
            node = TokenNode(branch.tip, token, self._free_slots.pop())
            branch.tip.children[token] = node
            self._nodes[node.slot] = node
        branch.slots[len(branch.tokens)] = node.slot
        branch.tokens.append(token)
        branch.tip = node

    def close(self, branch: Branch) -> None:
        """Release a branch's reservation. Its tokens stay cached until they are evicted."""
        self._open.remove(branch)
        self._reserved -= len(branch.slots)
        self._closed_tips.append(branch.tip)

    def invalidate(self) -> None:
        """Make new branches start from an empty tree. Open branches finish on the old one."""
        self._root = TokenNode()
        self._closed_tips.clear()
        self._evict()

    def _evict(self) -> None:
        """Keep the open branches, then the latest closed ones in up to half of the remaining room."""
        kept: set[int] = set()

        def slots_not_yet_kept(node: TokenNode) -> list[int]:
            slots = []
            while node.parent and node.slot not in kept:
                slots.append(node.slot)
                node = node.parent
            return slots

        for branch in self._open:
            kept.update(slots_not_yet_kept(branch.tip))
        needed = min(self.capacity, len(kept) * 3 // 2 + 1)
        if needed > self._usable_slots:
            self._free_slots += range(self._usable_slots, needed)
            self._usable_slots = needed
        limit = (len(kept) + self._usable_slots) // 2
        closed_tips = self._closed_tips
        self._closed_tips = deque(maxlen=_RECENT_BRANCHES)
        for tip in reversed(closed_tips):
            slots = slots_not_yet_kept(tip)
            if len(kept) + len(slots) > limit:
                break
            kept.update(slots)
            self._closed_tips.appendleft(tip)
        for slot in self._nodes.keys() - kept:
            node = self._nodes.pop(slot)
            assert node.parent
            del node.parent.children[node.token]
            self._free_slots.append(slot)
        self._free_slots.sort(reverse=True)  # Low slots go first, so that unused memory stays untouched.
