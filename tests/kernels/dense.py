"""What each op should give, in dense float64 NumPy.

Arguments are named as the op's inputs and attributes, and results as its outputs. A layout is a
`layouts.Layout`.
"""

import math

import numpy as np

QUANTIZED_LIMITS = {"int8": 127, "float8_e4m3fn": 448}

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def wide(array, absent=None):
    return absent if array is None else np.asarray(array).astype(np.float64)


def _mix64(x):
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x %= 2**64
        x = (x ^ x >> shift) * factor % 2**64
    return x ^ x >> 31


def _mix32(x):
    for shift, factor in (16, 0x7FEB352D), (15, 0x846CA68B):
        x = (x ^ x >> np.uint32(shift)) * np.uint32(factor)
    return x ^ x >> np.uint32(16)


def dropout_factors(shape, rate, seed, first=0):
    """0 or 1 / (1 - rate) for each element, whose flat indices count from `first`."""
    if not rate:
        return 1.0
    rate = float(np.float32(rate))
    key = _mix64(_mix64(int(seed[0]) + 0x9E3779B97F4A7C15) + int(seed[1]))
    index = first + np.arange(math.prod(shape), dtype=np.int64)
    low, high = index.astype(np.uint32), (index >> 32).astype(np.uint32)
    bits = _mix32(low ^ np.uint32(key % 2**32))
    bits = _mix32(bits + (high * np.uint32(0x9E3779B9) ^ np.uint32(key >> 32)))
    return (bits >= math.ceil(rate * 2**32)).reshape(shape) / (1 - rate)


def activate(z, activation):
    """The activation of z, and its derivative."""
    if activation in (None, "none"):
        return z, np.ones_like(z)
    if activation == "relu":
        return np.maximum(z, 0), (z > 0).astype(np.float64)
    if activation == "relu6":
        return np.clip(z, 0, 6), ((z > 0) & (z < 6)).astype(np.float64)
    if activation == "hard_swish":
        share = np.clip(z / 6 + 0.5, 0, 1)
        return z * share, share + np.where(abs(z) < 3, z / 6, 0)
    if activation == "gelu":
        share = _erfc(-z / math.sqrt(2)) / 2
        return z * share, share + z * np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    if activation == "gelu_tanh":
        scale = math.sqrt(2 / math.pi)
        tanh = np.tanh(scale * (z + 0.044715 * z**3))
        slope = (1 - tanh**2) * scale * (1 + 3 * 0.044715 * z**2)
        return z * (1 + tanh) / 2, (1 + tanh + z * slope) / 2
    assert activation == "silu", activation
    share = np.exp(-np.logaddexp(0, -z))
    return z * share, share * (1 + z * (1 - share))


def matmul(x, blocks, layout, bias=None, gate=None, transpose=False, activation="none"):
    blocks = wide(blocks)
    if gate is not None:
        gate = wide(gate)[:, None, None]
        blocks = np.where(gate == 0, 0, blocks) * gate
    matrix = layout.unpack(blocks)
    z = wide(x) @ (matrix.T if transpose else matrix) + wide(bias, 0)
    return {"y": activate(z, activation)[0], "preactivation": z}


def _spans(sizes):
    return [slice(end - size, end) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]


def grouped_matmul(x, weights, group_sizes, bias=None, transpose=False, activation="none"):
    weights = wide(weights).swapaxes(1, 2) if transpose else wide(weights)
    z = np.zeros((len(x), weights.shape[2]))
    for group, rows in enumerate(_spans(group_sizes)):
        z[rows] = wide(x[rows]) @ weights[group] + (0 if bias is None else wide(bias[group]))
    return {"y": activate(z, activation)[0], "preactivation": z}


def grouped_matmul_grad(a, b, group_sizes):
    parts = [wide(a[rows]).T @ wide(b[rows]) for rows in _spans(group_sizes)]
    return {"weights": np.reshape(parts, (len(parts), a.shape[1], b.shape[1]))}


def sampled_matmul(a, b, layout):
    leading = list(range(np.ndim(a) - 1))
    return {"blocks": layout.pack(np.tensordot(wide(a), wide(b), (leading, leading)))}


def epilogue_grad(dy, saved=None, activation="none", axis=-1):
    dz = wide(dy) * (1 if saved is None else activate(wide(saved), activation)[1])
    return {"dz": dz, "dbias": dz.sum(tuple(set(range(dz.ndim)) - {axis % dz.ndim}))}


def l2_normalize(weights, layout, gain=None, epsilon=1e-12, dy=None):
    """With dy, the gradients too."""
    w, gain = layout.unpack(wide(weights)), wide(gain, 1)
    others = tuple(range(w.ndim - 1))
    squares = (w * w).sum(others)
    inverse = np.maximum(squares, epsilon) ** -0.5
    result = {"y": layout.pack(gain * w * inverse)}
    if dy is not None:
        dy = layout.unpack(wide(dy))
        result["dgain"] = (dy * w).sum(others) * inverse
        radial = np.where(squares > epsilon, result["dgain"] * inverse, 0)
        result["dweights"] = layout.pack(gain * inverse * (dy - w * radial))
    return result


class _Rows:
    """Views data as [outer, groups, width, inner], with parameters and statistics to match."""

    def __init__(self, shape, axis, num_axes, groups):
        begin = axis % len(shape)
        before, after = shape[:begin], shape[begin + num_axes :]
        self.features = shape[begin : begin + num_axes]
        self.others = (*before, *after, *([groups] if groups > 1 else []))
        self.shape = math.prod(before), groups, math.prod(self.features) // groups, math.prod(after)

    def data(self, array, absent=None):
        return absent if array is None else wide(array).reshape(self.shape)

    def parameter(self, array, absent):
        return absent if array is None else wide(array).reshape(*self.shape[1:3], 1)

    def mean(self, data):
        return data.sum(2, keepdims=True) / max(1, self.shape[2])

    def normalize(self, data, kind, epsilon):
        mean = self.mean(data) * (kind == "layer")
        rstd = (self.mean((data - mean) ** 2) + epsilon) ** -0.5 * (self.shape[2] > 0)
        return (data - mean) * rstd, mean, rstd

    def as_statistic(self, values):
        return values[:, :, 0].swapaxes(1, 2).reshape(self.others)

    def as_parameter(self, data):
        return data.sum((0, 3)).reshape(self.features)


def norm(
    x,
    gamma=None,
    beta=None,
    bias=None,
    residual=None,
    seed=None,
    smooth_scale=None,
    *,
    kind="layer",
    axis=-1,
    num_axes=1,
    groups=1,
    epsilon=1e-5,
    gamma_offset=0.0,
    dropout=0.0,
    activation="none",
    quantize="none",
    total=None,
):
    """`quantized` is the quotient before rounding. `total`, if given, is the rounded sum."""
    rows = _Rows(x.shape, axis, num_axes, groups)
    kept = dropout_factors(rows.shape, dropout, seed)
    exact_total = (rows.data(x) + rows.parameter(bias, 0)) * kept + rows.data(residual, 0)
    unit, mean, rstd = rows.normalize(rows.data(total, exact_total), kind, epsilon)
    y = unit * (rows.parameter(gamma, 1) + gamma_offset) + rows.parameter(beta, 0)
    y = np.maximum(y, 0) if activation == "relu" else y
    result = {
        "y": y.reshape(x.shape),
        "total": exact_total.reshape(x.shape),
        "mean": rows.as_statistic(mean),
        "rstd": rows.as_statistic(rstd),
    }
    if quantize in QUANTIZED_LIMITS:
        smoothed = y * rows.parameter(smooth_scale, 1)
        scale = abs(smoothed).max(2, keepdims=True, initial=0) / QUANTIZED_LIMITS[quantize]
        result["quantized"] = (smoothed / np.where(scale == 0, 1, scale)).reshape(x.shape)
        result["scale"] = rows.as_statistic(scale)
    return result


def norm_grad(
    dy,
    total,
    gamma=None,
    beta=None,
    dtotal=None,
    seed=None,
    *,
    kind="layer",
    axis=-1,
    num_axes=1,
    groups=1,
    epsilon=1e-5,
    gamma_offset=0.0,
    dropout=0.0,
    activation="none",
    y=None,
):
    """`total` is what was normalised. Given the rounded `y`, the gradient starts from that."""
    rows = _Rows(dy.shape, axis, num_axes, groups)
    gain, beta = rows.parameter(gamma, 1) + gamma_offset, rows.parameter(beta, 0)
    unit, _, rstd = rows.normalize(rows.data(total), kind, epsilon)
    if y is not None:
        unit = (rows.data(y) - beta) / np.where(gain == 0, np.inf, gain)
    dz = rows.data(dy) * (unit * gain + beta > 0 if activation == "relu" else 1)
    dunit = dz * gain
    dsum = rstd * (dunit - rows.mean(dunit) * (kind == "layer") - unit * rows.mean(dunit * unit))
    dsum += rows.data(dtotal, 0)
    dx = dsum * dropout_factors(rows.shape, dropout, seed)
    return {
        "dx": dx.reshape(dy.shape),
        "dresidual": dsum.reshape(dy.shape),
        "dgamma": rows.as_parameter(dz * unit),
        "dbeta": rows.as_parameter(dz),
        "dbias": rows.as_parameter(dx),
    }


def group_norm(x, gain, offset, groups, epsilon):
    z = wide(x).reshape(len(x), np.prod(x.shape[1:-1]), groups, x.shape[-1] // groups)
    if z.size:
        z = (z - z.mean((1, 3), keepdims=True)) / np.sqrt(z.var((1, 3), keepdims=True) + epsilon)
    return z.reshape(x.shape) * wide(gain) + wide(offset)
