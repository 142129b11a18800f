"""Layer and RMS normalisation, with the stages that can be fused into them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_blocksparse._internals import tape_may_record
from tf_blocksparse.ops._arguments import Arguments, public_op
from tf_blocksparse.ops._norm_op import run_norm
from tf_blocksparse.ops._signature import Attributes
from tf_blocksparse.reference._common import Tensors

Axis = int | Sequence[int]
_EPSILONS = {"layer": 1e-5, "rms": 1e-6}


class NormResult(NamedTuple):
    """What `fused_norm` gives. A field that does not apply is None.

    Only `y` and `total` carry a gradient. `mean`, `rstd` and `scale` are float32, and have the
    shape of `x` without the normalised axes, then an axis of `groups` if that is over 1.

    Attributes:
        y: the normalised data, unless `keep_unquantized` was False.
        total: what was normalised, if there was a bias, a residual or dropout.
        mean: of each row, for a layer norm.
        rstd: one over the standard deviation, or over the root mean square, of each row.
        quantized: with `quantize`, `y` in that dtype.
        scale: with `quantize`, what each row of `quantized` is to be multiplied by.

    Examples:
        >>> result = bs.fused_norm([[1.0, 3.0]], kind="layer")
        >>> result.mean.numpy(), result.total
        (array([2.], dtype=float32), None)
    """

    y: tf.Tensor | None
    total: tf.Tensor | None
    mean: tf.Tensor | None
    rstd: tf.Tensor
    quantized: tf.Tensor | None
    scale: tf.Tensor | None


@public_op
def layer_norm(
    x: Any, gamma: Any = None, beta: Any = None, *, axis: Axis = -1, epsilon: float = 1e-5
) -> tf.Tensor:
    """Layer normalisation: `(x - mean) / sqrt(variance + epsilon) * gamma + beta`.

    Args:
        x: the data.
        gamma: the gain, with the sizes of the normalised axes in ascending order; by default 1.
        beta: added after the gain, and shaped as `gamma`; by default 0.
        axis: the axis, or list of axes, to normalise over.
        epsilon: added to the variance.

    Returns:
        A tensor with the shape and the dtype of `x`.

    Raises:
        TypeError: if an argument has the wrong type or dtype.
        ValueError: if an axis is out of range, or `gamma` or `beta` has the wrong shape.
            Where the op itself finds this, the error is `tf.errors.InvalidArgumentError`.

    Examples:
        >>> bs.layer_norm([[1.0, 3.0]], epsilon=0.0).numpy()
        array([[-1.,  1.]], dtype=float32)
    """
    return _plain_norm("layer", x, gamma, beta, axis, epsilon)


@public_op
def rms_norm(
    x: Any, gamma: Any = None, beta: Any = None, *, axis: Axis = -1, epsilon: float = 1e-6
) -> tf.Tensor:
    """RMS normalisation: `x / sqrt(mean(x**2) + epsilon) * gamma + beta`.

    Args:
        x: the data.
        gamma: the gain, with the sizes of the normalised axes in ascending order; by default 1.
        beta: added after the gain, and shaped as `gamma`; by default 0.
        axis: the axis, or list of axes, to normalise over.
        epsilon: added to the mean square.

    Returns:
        A tensor with the shape and the dtype of `x`.

    Raises:
        TypeError: if an argument has the wrong type or dtype.
        ValueError: if an axis is out of range, or `gamma` or `beta` has the wrong shape.
            Where the op itself finds this, the error is `tf.errors.InvalidArgumentError`.

    Examples:
        >>> bs.rms_norm([[1.0, 7.0]], epsilon=0.0).numpy()
        array([[0.2, 1.4]], dtype=float32)
    """
    return _plain_norm("rms", x, gamma, beta, axis, epsilon)


@public_op
def fused_norm(
    x: Any,
    gamma: Any = None,
    beta: Any = None,
    *,
    kind: str,
    axis: Axis = -1,
    epsilon: float | None = None,
    bias: Any = None,
    residual: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    gamma_offset: float = 0.0,
    groups: int = 1,
    activation: str | None = None,
    quantize: str | None = None,
    smooth_scale: Any = None,
    keep_unquantized: bool = True,
    save: str = "input",
) -> NormResult:
    """Normalises `total = dropout(x + bias) + residual` in one pass over memory.

    Args:
        x: the data.
        gamma: the gain, with the sizes of the normalised axes in ascending order.
        beta: added after the gain; shaped as `gamma`.
        kind: "layer" or "rms".
        axis: the axis, or list of axes, to normalise over.
        epsilon: by default 1e-5 for "layer" and 1e-6 for "rms".
        bias: shaped as `gamma`.
        residual: shaped as `x`. It may be float32 beside 16-bit `x`, and `total` has its dtype.
        dropout: the share of elements to zero; the rest are scaled up.
        seed: two integers, which alone decide the dropout mask.
        gamma_offset: the gain is `gamma + gamma_offset`.
        groups: normalises this many equal slices of the axes separately.
        activation: None or "relu".
        quantize: None, "int8" or "float8_e4m3fn"; each row gets a scale of its own.
        smooth_scale: shaped as `gamma`; multiplies `y` before quantising, and only there.
        keep_unquantized: if False, `y` is never written.
        save: with "output" the gradient is computed from `y`, so the input can be freed. A feature
            whose gain is zero cannot be recovered, so its gradient is refused, or NaN on a GPU.

    Returns:
        A `NormResult`, with the norm in `y` and the sum in `total`.

    Raises:
        TypeError: if an argument has the wrong type or dtype.
        ValueError: if a shape is wrong, or the options do not go together.
            Where the op itself finds this, the error is `tf.errors.InvalidArgumentError`.

    Examples:
        >>> result = bs.fused_norm([[0.0, 3.0]], kind="rms", residual=[[1.0, 4.0]], epsilon=0.0)
        >>> result.total.numpy(), result.y.numpy()
        (array([[1., 7.]], dtype=float32), array([[0.2, 1.4]], dtype=float32))
    """
    arguments = Arguments("fused_norm")
    x = arguments.data("x", x)
    parameters = arguments.parameters(
        x, gamma=gamma, beta=beta, bias=bias, smooth_scale=smooth_scale
    )
    inputs = {"x": x, **parameters}
    if residual is not None:
        inputs["residual"] = arguments.like(x, "residual", residual, or_float32=True)
    dropout = arguments.rate(dropout)
    if 0 < dropout < 1:
        inputs["seed"] = arguments.seed(seed)
    kind = arguments.choice("kind", kind, _EPSILONS)
    attributes = {
        "kind": kind,
        "epsilon": _EPSILONS[kind] if epsilon is None else arguments.real("epsilon", epsilon),
        "dropout": dropout,
        "gamma_offset": arguments.real("gamma_offset", gamma_offset),
        "groups": arguments.integer("groups", groups),
        "activation": arguments.choice("activation", activation, (None, "relu")),
        "quantize": arguments.choice("quantize", quantize, (None, "int8", "float8_e4m3fn")),
        "keep_unquantized": arguments.flag("keep_unquantized", keep_unquantized),
        "save": arguments.choice("save", save, ("input", "output")),
    }
    outputs = _over_axes(arguments, axis, inputs, attributes)
    if tape_may_record() or not tf.executing_eagerly():
        for name in ("mean", "rstd", "scale"):
            if name in outputs:
                outputs[name] = tf.stop_gradient(outputs[name])
    return NormResult._make(map(outputs.get, NormResult._fields))


def _plain_norm(kind: str, x: Any, gamma: Any, beta: Any, axis: Axis, epsilon: float) -> tf.Tensor:
    arguments = Arguments(f"{kind}_norm")
    x = arguments.data("x", x)
    inputs = {"x": x, **arguments.parameters(x, gamma=gamma, beta=beta)}
    attributes = {"kind": kind, "epsilon": arguments.real("epsilon", epsilon)}
    return _over_axes(arguments, axis, inputs, attributes)["y"]


def _over_axes(
    arguments: Arguments, axis: Axis, inputs: Tensors, attributes: Attributes
) -> Tensors:
    """Runs the op, which takes adjacent axes. Others are moved to the end, and back again."""
    if not isinstance(axis, (Sequence, np.ndarray)):
        return run_norm(inputs, {**attributes, "axis": arguments.integer("axis", axis)})
    rank = inputs["x"].shape.rank
    axes = _sorted_axes(arguments, axis, rank)
    attributes = {**attributes, "num_axes": len(axes)}
    # If the rank is unknown, the axes keep their signs, and -1 and 0 are no neighbours.
    have_one_sign = axes[0] >= 0 or axes[-1] < 0
    if have_one_sign and axes[-1] - axes[0] < len(axes):
        return run_norm(inputs, {**attributes, "axis": axes[0]})
    if rank is None:
        raise ValueError(arguments.message("axis", "adjacent when x's rank is unknown", axis))
    order = [other for other in range(rank) if other not in axes] + axes
    if "residual" in inputs and not inputs["residual"].shape.is_compatible_with(inputs["x"].shape):
        expected = f"of x's shape, {inputs['x'].shape}"
        raise ValueError(arguments.message("residual", expected, inputs["residual"].shape))
    moved = _transposed(inputs, ("x", "residual"), order)
    outputs = run_norm(moved, {**attributes, "axis": -len(axes)})
    return _transposed(outputs, ("y", "total", "quantized"), np.argsort(order).tolist())


def _sorted_axes(arguments: Arguments, axis: Any, rank: int | None) -> list[int]:
    axes = [arguments.integer("axis", item) for item in np.atleast_1d(np.array(axis, object))]
    if rank is not None:
        if not all(-rank <= item < rank for item in axes):
            raise ValueError(arguments.message("axis", f"within the {rank} axes of x", axis))
        axes = [item % rank for item in axes]
    if not axes or len(set(axes)) < len(axes):
        raise ValueError(arguments.message("axis", "one or more different axes", axis))
    return sorted(axes)


def _transposed(tensors: Tensors, names: Sequence[str], order: Sequence[int]) -> Tensors:
    return tensors | {name: tf.transpose(tensors[name], order) for name in names if name in tensors}
