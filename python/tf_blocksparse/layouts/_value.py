"""What the two kinds of layout share as values."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NoReturn


def check_config(owner: str, config: object, version: int, *keys: str) -> None:
    if not isinstance(config, Mapping):
        raise TypeError(f"{owner}: config must be a dict, got {type(config).__name__}")
    if config.get("version", version) != version:
        raise ValueError(
            f"{owner}: the config has format version {config['version']!r}, and this release "
            f"reads {version}; upgrade tf-blocksparse"
        )
    if missing := [key for key in ("version", *keys) if key not in config]:
        raise ValueError(f"{owner}: the config lacks {', '.join(missing)}")


class LayoutValue:
    """Immutable, and equal to another if the ops would get the same attribute."""

    @cached_property
    def _encoded(self) -> bytes:
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, LayoutValue):
            return NotImplemented
        return self._encoded == other._encoded

    def __hash__(self) -> int:
        return hash(self._encoded)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is immutable: cannot set {name}")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is immutable: cannot delete {name}")
