"""Chooses what a full memory tier forgets."""

import heapq
import itertools


class LruK:
    """Evicts the key whose K-th latest use is oldest. With K = 1 that is plain LRU.

    Keys used fewer than K times go first, so one pass over many new kernels cannot push out
    those that every model needs.
    """

    def __init__(self, k: int) -> None:
        self._k = k
        self._clock = itertools.count(1)
        self._uses: dict[str, tuple[int, ...]] = {}
        # Holds outdated items too, which `evict` skips.
        self._queue: list[tuple[tuple[int, ...], str]] = []

    def use(self, key: str) -> None:
        earlier = self._uses.get(key, (0,) * self._k)
        self._uses[key] = uses = (*earlier[1:], next(self._clock))
        heapq.heappush(self._queue, (uses, key))
        if len(self._queue) > 2 * len(self._uses) + 16:
            self._queue = [(times, name) for name, times in self._uses.items()]
            heapq.heapify(self._queue)

    def evict(self) -> str:
        while True:
            uses, key = heapq.heappop(self._queue)
            if self._uses.get(key) == uses:
                del self._uses[key]
                return key
