"""The norm family, as core/norm_args.h defines it."""

from typing import Any

import tensorflow as tf

from tf_blocksparse.reference._common import Tensors, widen
from tf_blocksparse.reference._dropout import drop
from tf_blocksparse.reference._epilogue import activate

_LIMITS = {"int8": 127, "float8_e4m3fn": 448}


class _Rows:
    """Views data as `[outer, groups, width, inner]`, with parameters and statistics to match."""

    def __init__(self, data: tf.Tensor, axis: int, num_axes: int, groups: int, **_: object) -> None:
        end = (axis + num_axes) or None  # an end of 0 follows axis -1
        self._static = data.shape
        self._shape = shape = tf.shape(data, tf.int64)
        before, self._features = shape[:axis], shape[axis:end]
        after = shape[end:] if end else shape[:0]
        last = [groups] if groups > 1 else []
        self._others = tf.concat([before, after, tf.constant(last, tf.int64)], 0)
        static_after = data.shape[end:] if end else []
        self._static_others = data.shape[:axis].concatenate(static_after).concatenate(last)
        self._outer, self._inner = tf.reduce_prod(before), tf.reduce_prod(after)
        self._groups, self.width = groups, tf.reduce_prod(self._features) // groups

    def data(self, tensor: tf.Tensor) -> tf.Tensor:
        return tf.reshape(widen(tensor), [self._outer, self._groups, self.width, self._inner])

    def parameter(self, tensor: tf.Tensor | None, absent: float) -> tf.Tensor | float:
        if tensor is None:
            return absent
        return tf.reshape(widen(tensor), [self._groups, self.width, 1])

    def statistic(self, tensor: tf.Tensor) -> tf.Tensor:
        split = tf.reshape(tensor, [self._outer, self._inner, 1, self._groups])
        return tf.transpose(split, [0, 3, 2, 1])

    def per_element(self, tensor: tf.Tensor) -> tf.Tensor:
        return tf.math.divide_no_nan(tensor, tf.cast(self.width, tensor.dtype))

    def mean(self, data: tf.Tensor) -> tf.Tensor:
        return self.per_element(tf.reduce_sum(data, 2, keepdims=True))

    def as_data(self, data: tf.Tensor) -> tf.Tensor:
        result = tf.reshape(data, self._shape)
        result.set_shape(self._static)
        return result

    def as_statistic(self, values: tf.Tensor) -> tf.Tensor:
        result = tf.reshape(tf.transpose(values, [0, 3, 2, 1]), self._others)
        result.set_shape(self._static_others)
        return result

    def sum_to_parameter(self, data: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.reduce_sum(data, [0, 3]), self._features)


def norm(
    x: tf.Tensor,
    gamma: tf.Tensor | None = None,
    beta: tf.Tensor | None = None,
    bias: tf.Tensor | None = None,
    residual: tf.Tensor | None = None,
    seed: tf.Tensor | None = None,
    smooth_scale: tf.Tensor | None = None,
    **options: Any,
) -> Tensors:
    rows = _Rows(x, **options)
    total = drop(rows.data(x) + rows.parameter(bias, 0), options["dropout"], seed)
    if residual is not None:
        total += rows.data(residual)
    total = widen(tf.cast(total, (x if residual is None else residual).dtype))
    outputs = {"total": rows.as_data(total)}
    if options["kind"] == "layer":
        mean = rows.mean(total)
        outputs["mean"] = rows.as_statistic(mean)
        total -= mean
    rstd = tf.math.rsqrt(rows.mean(tf.square(total)) + options["epsilon"])
    outputs["rstd"] = rows.as_statistic(tf.where(rows.width > 0, rstd, tf.zeros([], rstd.dtype)))
    gain = rows.parameter(gamma, 1) + options["gamma_offset"]
    y = activate(total * rstd * gain + rows.parameter(beta, 0), options["activation"])
    outputs["y"] = rows.as_data(y)
    if limit := _LIMITS.get(options["quantize"]):
        smoothed = tf.stop_gradient(y * rows.parameter(smooth_scale, 1))
        scale = tf.maximum(tf.reduce_max(tf.abs(smoothed), 2, keepdims=True), 0) / limit
        quotient = tf.clip_by_value(tf.math.divide_no_nan(smoothed, scale), -limit, limit)
        is_integer = options["quantize"] == "int8"
        outputs["quantized"] = rows.as_data(tf.round(quotient) if is_integer else quotient)
        outputs["scale"] = rows.as_statistic(scale)
    return outputs


def _normalised(
    rows: _Rows,
    saved: tf.Tensor,
    rstd: tf.Tensor,
    mean: tf.Tensor | None = None,
    gamma: tf.Tensor | None = None,
    beta: tf.Tensor | None = None,
    **options: Any,
) -> tf.Tensor:
    """The data before gain and beta, from what the forward op kept."""
    data = rows.data(saved)
    if options["save"] == "output":
        gain = rows.parameter(gamma, 1) + options["gamma_offset"]
        return (data - rows.parameter(beta, 0)) / gain
    return (data if mean is None else data - rows.statistic(mean)) * rows.statistic(rstd)


def norm_grad(dy: tf.Tensor, dtotal: tf.Tensor | None = None, **kept: Any) -> Tensors:
    """`kept` holds the op's other inputs and its attributes."""
    rows = _Rows(dy, **kept)
    normalised = _normalised(rows, **kept)
    gain = rows.parameter(kept.get("gamma"), 1) + kept["gamma_offset"]
    dz = rows.data(dy)
    if kept["activation"] == "relu":
        dz *= tf.cast(normalised * gain + rows.parameter(kept.get("beta"), 0) > 0, dz.dtype)
    dnormalised = dz * gain
    dsum = dnormalised - normalised * rows.mean(dnormalised * normalised)
    if kept["kind"] == "layer":
        dsum -= rows.mean(dnormalised)
    dsum *= rows.statistic(kept["rstd"])
    if dtotal is not None:
        dsum += rows.data(dtotal)
    dx = drop(dsum, kept["dropout"], kept.get("seed"))
    return {
        "dx": rows.as_data(dx),
        "dresidual": rows.as_data(dsum),
        "dgamma": rows.sum_to_parameter(dz * normalised),
        "dbeta": rows.sum_to_parameter(dz),
        "dbias": rows.sum_to_parameter(dx),
    }


def statistics_grad(dmean: tf.Tensor | None, drstd: tf.Tensor | None, **kept: Any) -> tf.Tensor:
    """What the gradients of the statistics add to that of the total."""
    rows = _Rows(kept["saved"], **kept)
    normalised = _normalised(rows, **kept)
    dsum = tf.zeros_like(normalised)
    if dmean is not None:
        dsum += rows.statistic(dmean)
    if drstd is not None:
        dsum -= normalised * rows.statistic(drstd * tf.square(kept["rstd"]))
    return rows.as_data(rows.per_element(dsum))
