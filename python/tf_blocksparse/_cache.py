"""A cache that is bounded in bytes, for the encoded forms of layouts and masks."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value")

# All caches of plans may hold 512 MB together. Most of that goes to the one in core/plan.cc.
_MAX_BYTES, _MAX_ENTRIES = 32 << 20, 512


class BoundedCache(Generic[_Key, _Value]):
    """Calls `make` for a key that it lacks, and drops the least recently used ones.

    `size` gives the bytes that a key and its value hold together.
    """

    def __init__(self, make: Callable[[_Key], _Value], size: Callable[[_Key, _Value], int]) -> None:
        self._make, self._size = make, size
        self._entries: OrderedDict[_Key, tuple[_Key, _Value, int]] = OrderedDict()
        self._lock = threading.Lock()

    def __call__(self, key: _Key) -> _Value:
        with self._lock:
            if entry := self._entries.get(key):
                stored_key, stored_value, _ = entry
                # The stored key is found by identity, which saves comparing a large key again.
                self._entries.move_to_end(stored_key)
                return stored_value
        value = self._make(key)
        with self._lock:
            self._entries.setdefault(key, (key, value, self._size(key, value)))
            # `OrderedDict.values` would hash every key again, and `dict.values` does not.
            sizes = [size for _, _, size in dict.values(self._entries)]
            # The largest entry is not counted. Otherwise a huge plan and a small one that are used
            # in turn would evict each other.
            while len(sizes) > _MAX_ENTRIES or sum(sizes) - max(sizes) > _MAX_BYTES:
                _, (_, _, dropped) = self._entries.popitem(last=False)
                sizes.remove(dropped)
        return value
