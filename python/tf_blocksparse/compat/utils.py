"""Small helpers of old programs' set-up code."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

__all__ = ["ceil_div", "reduce_mul", "reset_scalar_constants", "scalar_constant", "set_entropy"]


def ceil_div(x: Any, y: Any) -> Any:
    """Divides two integers, and rounds up.

    Args:
        x: the dividend.
        y: the divisor, which must be positive.

    Returns:
        The least integer that is at least `x / y`.

    Examples:
        >>> bs.compat.ceil_div(7, 2)
        4
    """
    return (x + y - 1) // y


def reduce_mul(vals: Iterable[Any], init: Any = 1) -> Any:
    """Multiplies some numbers together, such as the sizes of a shape.

    Args:
        vals: the numbers.
        init: the first factor, which is the result if `vals` is empty.

    Returns:
        The product of `init` and all of `vals`.

    Examples:
        >>> bs.compat.reduce_mul([2, 3, 4])
        24
    """
    return math.prod(vals, start=init)


def scalar_constant(value: Any, dtype: Any = None, name: str | None = None) -> tf.Tensor:
    """Makes a constant tensor from a number.

    Args:
        value: a number, or a tensor.
        dtype: the dtype of the constant, by default inferred from `value`.
        name: the name of the op.

    Returns:
        The constant. If `value` is already a tensor it is returned as it is, and `dtype` and `name`
            are ignored.

    Examples:
        >>> half = bs.compat.scalar_constant(0.5, tf.float16)
        >>> half.dtype.name, float(half)
        ('float16', 0.5)
    """
    return value if tf.is_tensor(value) else tf.constant(value, dtype, name=name)


def reset_scalar_constants() -> None:
    """Does nothing, because no constant outlives its graph here.

    Examples:
        >>> bs.compat.reset_scalar_constants() is None
        True
    """


def set_entropy(init: Any = None) -> None:
    """Does nothing, because `dropout` draws from TensorFlow's generator, which needs no set-up.

    To seed that generator, call `tf.random.set_seed`.

    Args:
        init: is accepted and ignored.

    Examples:
        >>> bs.compat.set_entropy() is None
        True
    """
