"""Small helpers of old programs' set-up code."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

__all__ = ["ceil_div", "reduce_mul", "reset_scalar_constants", "scalar_constant", "set_entropy"]


def ceil_div(x: Any, y: Any) -> Any:
    return (x + y - 1) // y


def reduce_mul(vals: Iterable[Any], init: Any = 1) -> Any:
    return math.prod(vals, start=init)


def scalar_constant(value: Any, dtype: Any = None, name: str | None = None) -> tf.Tensor:
    """A number as a tensor. A tensor is returned as it is."""
    return value if tf.is_tensor(value) else tf.constant(value, dtype, name=name)


def reset_scalar_constants() -> None:
    """Has no effect: no constant outlives its graph here."""


def set_entropy(init: Any = None) -> None:
    """Has no effect: `dropout` draws from TensorFlow's generator, which needs no set-up."""
