"""Element-wise helpers, on stock ops."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_blocksparse.compat._tensors import flat, scalar, sizes, with_features
from tf_blocksparse.ops._arguments import Arguments
from tf_blocksparse.reference._common import widen

__all__ = [
    "add", "add_n", "add_n8", "assign_add", "bias_relu", "divide", "dropout", "elu", "exp",
    "fancy_gather", "fast_gelu", "filter_tensor", "float_cast", "gelu", "log", "maximum", "minimum",
    "multiply", "negative", "reciprocal", "reduce_max", "relu", "scale_tensor", "sigmoid", "sqrt",
    "square", "subtract", "swish", "tanh",
]  # fmt: skip


def _binary(operation: Callable[..., tf.Tensor], x: Any, y: Any, name: str | None) -> tf.Tensor:
    """Lets a binary op take 16-bit data with a float32 operand, and give a 16-bit result."""
    dtypes = {tf.as_dtype(each.dtype).base_dtype for each in (x, y) if hasattr(each, "dtype")}
    for narrow in tf.float16, tf.bfloat16:
        if dtypes == {narrow, tf.float32}:  # data beside a bias or a gain
            return tf.cast(operation(widen(x), widen(y)), narrow, name)
    return operation(x, y, name)


def add(x: Any, y: Any, name: str | None = None) -> tf.Tensor:
    """Adds `y` to `x`, element by element.

    Args:
        x: the first operand.
        y: the second operand, which broadcasts with `x`. The two have the same dtype, or one is a
            16-bit float and the other is float32.
        name: the name of the op.

    Returns:
        The sums. If one operand is a 16-bit float, so is the result.

    Examples:
        >>> bs.compat.add(tf.constant([6.0, 1.0]), [2.0, 4.0]).numpy().tolist()
        [8.0, 5.0]
    """
    return _binary(tf.add, x, y, name)


def subtract(x: Any, y: Any, name: str | None = None) -> tf.Tensor:
    """Subtracts `y` from `x`, element by element.

    Args:
        x: the first operand.
        y: the second operand, which broadcasts with `x`. The two have the same dtype, or one is a
            16-bit float and the other is float32.
        name: the name of the op.

    Returns:
        The differences. If one operand is a 16-bit float, so is the result.

    Examples:
        >>> bs.compat.subtract(tf.constant([6.0, 1.0]), [2.0, 4.0]).numpy().tolist()
        [4.0, -3.0]
    """
    return _binary(tf.subtract, x, y, name)


def multiply(x: Any, y: Any, name: str | None = None) -> tf.Tensor:
    """Multiplies `x` by `y`, element by element.

    Args:
        x: the first operand.
        y: the second operand, which broadcasts with `x`. The two have the same dtype, or one is a
            16-bit float and the other is float32.
        name: the name of the op.

    Returns:
        The products. If one operand is a 16-bit float, so is the result.

    Examples:
        >>> bs.compat.multiply(tf.constant([6.0, 1.0]), [2.0, 4.0]).numpy().tolist()
        [12.0, 4.0]
    """
    return _binary(tf.multiply, x, y, name)


def divide(x: Any, y: Any, name: str | None = None) -> tf.Tensor:
    """Divides `x` by `y`, element by element.

    Args:
        x: the first operand.
        y: the second operand, which broadcasts with `x`. The two have the same dtype, or one is a
            16-bit float and the other is float32.
        name: the name of the op.

    Returns:
        The quotients. If one operand is a 16-bit float, so is the result.

    Examples:
        >>> bs.compat.divide(tf.constant([6.0, 1.0]), [2.0, 4.0]).numpy().tolist()
        [3.0, 0.25]
    """
    return _binary(tf.divide, x, y, name)


def maximum(x: Any, y: Any, name: str | None = None) -> tf.Tensor:
    """Takes the larger of `x` and `y`, element by element.

    Args:
        x: the first operand.
        y: the second operand, which broadcasts with `x`. The two have the same dtype, or one is a
            16-bit float and the other is float32.
        name: the name of the op.

    Returns:
        The larger elements. If one operand is a 16-bit float, so is the result.

    Examples:
        >>> bs.compat.maximum(tf.constant([6.0, 1.0]), [2.0, 4.0]).numpy().tolist()
        [6.0, 4.0]
    """
    return _binary(tf.maximum, x, y, name)


def minimum(x: Any, y: Any, name: str | None = None) -> tf.Tensor:
    """Takes the smaller of `x` and `y`, element by element.

    Args:
        x: the first operand.
        y: the second operand, which broadcasts with `x`. The two have the same dtype, or one is a
            16-bit float and the other is float32.
        name: the name of the op.

    Returns:
        The smaller elements. If one operand is a 16-bit float, so is the result.

    Examples:
        >>> bs.compat.minimum(tf.constant([6.0, 1.0]), [2.0, 4.0]).numpy().tolist()
        [2.0, 1.0]
    """
    return _binary(tf.minimum, x, y, name)


def negative(x: Any, name: str | None = None) -> tf.Tensor:
    """Changes the sign of each element, as `tf.math.negative` does.

    Args:
        x: the data.
        name: the name of the op.

    Returns:
        A tensor with the shape and the dtype of `x`.

    Examples:
        >>> bs.compat.negative([1.0, -2.0]).numpy().tolist()
        [-1.0, 2.0]
    """
    return tf.math.negative(x, name)


def reciprocal(x: Any, name: str | None = None) -> tf.Tensor:
    """Computes `1 / x` for each element, as `tf.math.reciprocal` does.

    Args:
        x: the data.
        name: the name of the op.

    Returns:
        A tensor with the shape and the dtype of `x`.

    Examples:
        >>> round(float(bs.compat.reciprocal(4.0)), 3)
        0.25
    """
    return tf.math.reciprocal(x, name)


def square(x: Any, name: str | None = None) -> tf.Tensor:
    """Squares each element, as `tf.math.square` does.

    Args:
        x: the data.
        name: the name of the op.

    Returns:
        A tensor with the shape and the dtype of `x`.

    Examples:
        >>> bs.compat.square([2.0, -3.0]).numpy().tolist()
        [4.0, 9.0]
    """
    return tf.math.square(x, name)


def sqrt(x: Any, name: str | None = None) -> tf.Tensor:
    """Takes the square root of each element, as `tf.math.sqrt` does.

    Args:
        x: the data.
        name: the name of the op.

    Returns:
        A tensor with the shape and the dtype of `x`.

    Examples:
        >>> round(float(bs.compat.sqrt(9.0)), 3)
        3.0
    """
    return tf.math.sqrt(x, name)


def exp(x: Any, name: str | None = None) -> tf.Tensor:
    """Takes the exponential of each element, as `tf.math.exp` does.

    Args:
        x: the data.
        name: the name of the op.

    Returns:
        A tensor with the shape and the dtype of `x`.

    Examples:
        >>> round(float(bs.compat.exp(1.0)), 3)
        2.718
    """
    return tf.math.exp(x, name)


def log(x: Any, name: str | None = None) -> tf.Tensor:
    """Takes the natural logarithm of each element, as `tf.math.log` does.

    Args:
        x: the data.
        name: the name of the op.

    Returns:
        A tensor with the shape and the dtype of `x`.

    Examples:
        >>> round(float(bs.compat.log(10.0)), 3)
        2.303
    """
    return tf.math.log(x, name)


def sigmoid(x: Any, name: str | None = None) -> tf.Tensor:
    """Computes `1 / (1 + exp(-x))` for each element, as `tf.math.sigmoid` does.

    Args:
        x: the data.
        name: the name of the op.

    Returns:
        A tensor with the shape and the dtype of `x`.

    Examples:
        >>> round(float(bs.compat.sigmoid(0.0)), 3)
        0.5
    """
    return tf.math.sigmoid(x, name)


def tanh(x: Any, name: str | None = None) -> tf.Tensor:
    """Takes the hyperbolic tangent of each element, as `tf.math.tanh` does.

    Args:
        x: the data.
        name: the name of the op.

    Returns:
        A tensor with the shape and the dtype of `x`.

    Examples:
        >>> round(float(bs.compat.tanh(1.0)), 3)
        0.762
    """
    return tf.math.tanh(x, name)


def _widely(op: str, x: Any, function: Callable[..., tf.Tensor], name: str | None) -> tf.Tensor:
    """Applies `function` in float32 at least, so that 16-bit data is rounded only at the end."""
    x = Arguments(op).data("x", x)
    with tf.name_scope(name or op):
        return tf.cast(function(widen(x)), x.dtype)


def relu(x: Any, name: str | None = None) -> tf.Tensor:
    """Replaces each negative element with zero.

    Args:
        x: the data.
        name: the name of the op.

    Returns:
        A tensor with the shape and the dtype of `x`.

    Examples:
        >>> bs.compat.relu([-1.0, 2.0]).numpy().tolist()
        [0.0, 2.0]
    """
    return tf.nn.relu(x, name)


def elu(x: Any, alpha: float = 1.0, name: str | None = None) -> tf.Tensor:
    """Keeps the positive elements, and replaces the others with `alpha * (exp(x) - 1)`.

    Args:
        x: the data.
        alpha: the result tends to `-alpha` as `x` falls.
        name: the name scope of its ops.

    Returns:
        A tensor with the shape and the dtype of `x`.

    Raises:
        TypeError: if `x` is not floating-point.

    Examples:
        >>> bs.compat.elu([-20.0, 2.0], alpha=0.5).numpy().round(3).tolist()
        [-0.5, 2.0]
    """
    return _widely("elu", x, lambda z: tf.where(z > 0, z, alpha * tf.nn.elu(z)), name)


def gelu(x: Any, alpha: float = 0.044715, name: str | None = None) -> tf.Tensor:
    """Applies the GELU activation in its tanh form.

    The result is `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + alpha * x**3)))`.

    Args:
        x: the data.
        alpha: the weight of the cube.
        name: the name scope of its ops.

    Returns:
        A tensor with the shape and the dtype of `x`.

    Raises:
        TypeError: if `x` is not floating-point.

    Examples:
        >>> round(float(bs.compat.gelu(1.0)), 3)
        0.841
    """
    slope = math.sqrt(8 / math.pi)
    return _widely("gelu", x, lambda z: z * tf.sigmoid(slope * (z + alpha * z * z * z)), name)


def swish(x: Any, alpha: float = 1.0, name: str | None = None) -> tf.Tensor:
    """Computes `x * sigmoid(alpha * x)` for each element.

    Args:
        x: the data.
        alpha: the steepness of the sigmoid.
        name: the name scope of its ops.

    Returns:
        A tensor with the shape and the dtype of `x`.

    Raises:
        TypeError: if `x` is not floating-point.

    Examples:
        >>> round(float(bs.compat.swish(1.0)), 3)
        0.731
    """
    return _widely("swish", x, lambda z: z * tf.sigmoid(alpha * z), name)


def fast_gelu(x: Any, name: str | None = None) -> tf.Tensor:
    """Approximates the GELU activation by `x * sigmoid(1.702 * x)`.

    Args:
        x: the data.
        name: the name scope of its ops.

    Returns:
        A tensor with the shape and the dtype of `x`.

    Raises:
        TypeError: if `x` is not floating-point.

    Examples:
        >>> round(float(bs.compat.fast_gelu(1.0)), 3)
        0.846
    """
    return swish(x, 1.702, name)


def bias_relu(
    x: Any,
    b: Any,
    axis: int = -1,
    relu: bool = False,
    fast_gelu: bool = False,
    atomics: bool = True,
    bench: int = 0,
    use_tf: bool = False,
) -> tf.Tensor:
    """Adds a bias along one axis, and then applies the activation that is asked for, if any.

    Args:
        x: the data.
        b: the bias, with one value for each feature, in any shape.
        axis: the axis of the features.
        relu: if True, a ReLU follows the bias.
        fast_gelu: if True, the function `fast_gelu` follows the bias.
        atomics: is accepted and ignored.
        bench: is accepted and ignored.
        use_tf: is accepted and ignored.

    Returns:
        A tensor with the shape and the dtype of `x`.

    Raises:
        TypeError: if `x` or `b` is not floating-point.
        ValueError: if both activations are asked for, `x` has no such axis, or `b` has the wrong
            number of values.

    Examples:
        >>> bs.compat.bias_relu([[1.0, 2.0]], [-3.0, 1.0], relu=True).numpy().tolist()
        [[0.0, 3.0]]
    """
    if relu and fast_gelu:
        raise ValueError("bias_relu takes either relu or fast_gelu, and got both")
    x = with_features("bias_relu", "x", x, axis, None)
    wide = widen(x)
    later_axes = -1 - axis if axis < 0 else x.shape.rank - 1 - axis
    bias = flat("bias_relu", "b", b, sizes(x)[axis], wide.dtype)
    z = wide + tf.reshape(bias, [-1] + [1] * later_axes)
    if relu:
        z = tf.nn.relu(z)
    elif fast_gelu:
        z = swish(z, 1.702)
    return tf.cast(z, x.dtype)


def float_cast(x: Any, dtype: Any, dx_dtype: Any = None, name: str | None = None) -> tf.Tensor:
    """Casts a tensor to another dtype, as `tf.cast` does.

    Args:
        x: the data.
        dtype: the dtype of the result.
        dx_dtype: is accepted and ignored. The gradient always has the dtype of `x`.
        name: the name of the op.

    Returns:
        The values of `x` in `dtype`.

    Examples:
        >>> bs.compat.float_cast(tf.ones([2]), tf.float16).dtype.name
        'float16'
    """
    return tf.cast(x, dtype, name)


def filter_tensor(
    x: Any,
    scale: Any = 1.0,
    saturate: float = 0.0,
    zero_infs: bool = False,
    zero_nans: bool = False,
) -> tf.Tensor:
    """Zeroes infinities and NaNs if asked to, then scales, and then clips.

    The gradient goes through the same three steps on its way back.

    Args:
        x: the data.
        scale: a number or a scalar tensor that multiplies each element. It gets no gradient.
        saturate: if it is not zero, each scaled element is clipped to at most this magnitude.
        zero_infs: if True, infinities become zero.
        zero_nans: if True, NaNs become zero.

    Returns:
        A tensor with the shape and the dtype of `x`.

    Raises:
        TypeError: if `x` is not floating-point.

    Examples:
        >>> y = bs.compat.filter_tensor([1.0, np.inf, -9.0], 2.0, saturate=5.0, zero_infs=True)
        >>> y.numpy().tolist()
        [2.0, 0.0, -5.0]
    """
    x = Arguments("filter_tensor").data("x", x)
    factor = tf.stop_gradient(scalar(scale, widen(x).dtype))

    def clean(z: tf.Tensor) -> tf.Tensor:
        if zero_infs:
            z = tf.where(tf.math.is_inf(z), tf.zeros_like(z), z)
        if zero_nans:
            z = tf.where(tf.math.is_nan(z), tf.zeros_like(z), z)
        return tf.clip_by_value(z * factor, -saturate, saturate) if saturate else z * factor

    def both_ways(x: tf.Tensor) -> Any:
        run = functools.partial(_widely, "filter_tensor", function=clean, name=None)
        return run(x), lambda dy: run(dy)

    return tf.custom_gradient(both_ways)(x)


def scale_tensor(x: Any, scale: Any = 1.0) -> tf.Tensor:
    """Multiplies a tensor by a scalar, in float32 at least.

    Args:
        x: the data.
        scale: a number or a scalar tensor. It gets no gradient.

    Returns:
        A tensor with the shape and the dtype of `x`.

    Raises:
        TypeError: if `x` is not floating-point.

    Examples:
        >>> bs.compat.scale_tensor([1.0, 2.0], 3.0).numpy().tolist()
        [3.0, 6.0]
    """
    return filter_tensor(x, scale)


def dropout(
    x: Any, keep_prob: Any, mask: Any = None, mask_shape: Sequence[Any] | None = None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Zeroes elements at random, and divides the others by `keep_prob`.

    Args:
        x: the data.
        keep_prob: the probability that an element is kept, as a number or a scalar tensor.
        mask: booleans that are true where an element is kept, and that broadcast to `x`. Pass the
            mask of an earlier call to drop the same elements. By default a new one is drawn.
        mask_shape: the shape of a new mask, by default that of `x`. Along an axis of size 1, the
            elements are kept or dropped together. It is ignored if `mask` is given.

    Returns:
        The pair `(y, mask)`, in which `y` has the shape and the dtype of `x`.

    Raises:
        TypeError: if `x` is not floating-point, or `mask` is not boolean.
        ValueError: if `keep_prob` is a number that is not above 0 and at most 1.

    Examples:
        >>> y, mask = bs.compat.dropout([1.0, 2.0, 3.0], 0.5, mask=[True, False, True])
        >>> y.numpy().tolist()
        [2.0, 0.0, 6.0]
    """
    arguments = Arguments("dropout")
    x = arguments.data("x", x)
    if not tf.is_tensor(keep_prob) and not 0 < keep_prob <= 1:
        raise ValueError(arguments.message("keep_prob", "above 0 and at most 1", keep_prob))
    if mask is None:
        shape = mask_shape
        if not tf.is_tensor(shape):
            shape = tf.shape(x) if shape is None or not len(shape) else list(shape)
        mask = tf.random.uniform(shape) < scalar(keep_prob, tf.float32)
    mask, wide = arguments.booleans("mask", mask), widen(x)
    kept = tf.where(tf.broadcast_to(mask, tf.shape(x)), wide, tf.zeros([], wide.dtype))
    return tf.cast(kept / scalar(keep_prob, wide.dtype), x.dtype), mask


def add_n(xs: Sequence[Any], name: str | None = "AddN") -> tf.Tensor:
    """Adds several tensors element by element, in float32 at least.

    Args:
        xs: one or more tensors of the same shape.
        name: the name of the op.

    Returns:
        The sum, in the dtype of the first tensor.

    Raises:
        TypeError: if one of `xs` is not floating-point.
        ValueError: if `xs` is empty.

    Examples:
        >>> bs.compat.add_n([[1.0, 2.0], [3.0, 4.0]]).numpy().tolist()
        [4.0, 6.0]
    """
    terms = [Arguments("add_n").data("xs", x) for x in xs]
    return tf.cast(tf.add_n(list(map(widen, terms)), name), terms[0].dtype)


def add_n8(xs: Sequence[Any], name: str | None = "AddN") -> tf.Tensor:
    """Does the same as `add_n`, and takes any number of tensors.

    Args:
        xs: one or more tensors of the same shape.
        name: the name of the op.

    Returns:
        The sum, in the dtype of the first tensor.

    Raises:
        TypeError: if one of `xs` is not floating-point.
        ValueError: if `xs` is empty.

    Examples:
        >>> bs.compat.add_n8([[1.0, 2.0]] * 9).numpy().tolist()
        [9.0, 18.0]
    """
    return add_n(xs, name)


def assign_add(y: Any, x: Any, name: str | None = None) -> tf.Tensor:
    """Adds `x` to the variable `y`, in place.

    Args:
        y: the variable.
        x: the amount to add, with the shape and the dtype of `y`.
        name: the name scope of its ops.

    Returns:
        The result of the assignment to `y`. In a session, run it to update the variable.

    Raises:
        TypeError: if `y` is not a variable.

    Examples:
        >>> y = tf.Variable([1.0, 2.0])
        >>> update = bs.compat.assign_add(y, [10.0, 10.0])
        >>> y.numpy().tolist()
        [11.0, 12.0]
    """
    if not hasattr(y, "assign_add"):
        raise TypeError(Arguments("assign_add").message("y", "a variable", type(y).__name__))
    with tf.name_scope(name or "assign_add"):
        return y.assign_add(x)


def fancy_gather(x: Any, idx: Any, use_tf: bool = False) -> tf.Tensor:
    """Picks one entry of `x` for each index, such as `x[i, j, idx[i, j]]` if `idx` has two axes.

    Args:
        x: the data. Its leading axes are those of `idx`, and the next is the one to pick from.
        idx: the indices, with any known number of axes. A negative index reads the first entry.
        use_tf: is accepted and ignored.

    Returns:
        A tensor shaped as `x` without the axis that was picked from.

    Raises:
        TypeError: if `idx` does not hold integers.

    Examples:
        >>> x = tf.constant([[1.0, 2.0], [3.0, 4.0]])
        >>> bs.compat.fancy_gather(x, [1, -1]).numpy().tolist()
        [2.0, 3.0]
    """
    idx = Arguments("fancy_gather").integers("idx", idx)
    return tf.gather(x, tf.maximum(idx, 0), axis=idx.shape.rank, batch_dims=idx.shape.rank)


def reduce_max(x: Any, axis: int, keepdims: bool = False, use_tf: bool = False) -> tf.Tensor:
    """Finds the largest element along an axis, as `tf.reduce_max` does.

    Args:
        x: the data.
        axis: the axis to reduce.
        keepdims: if True, that axis stays, with size 1.
        use_tf: is accepted and ignored.

    Returns:
        The largest elements, in the dtype of `x`.

    Examples:
        >>> bs.compat.reduce_max([[1.0, 4.0], [3.0, 2.0]], axis=1).numpy().tolist()
        [4.0, 3.0]
    """
    return tf.reduce_max(x, axis, keepdims)
