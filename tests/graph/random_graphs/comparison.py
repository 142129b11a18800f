"""Compares an optimised program with the original, element by element.

No one tolerance fits all elements: some are ill-conditioned, and in others a lost epsilon is the
whole error. So each gets its own, from runs of the original in float64. One run is exact, and shows
the original's own error. The others add noise wherever the original rounds, and show how far
another order of operations could move the element.
"""

import functools
import traceback

import numpy as np
import tensorflow as tf

import tf_blocksparse as bs

from .control import ASSERTION

_NOISY_PAIRS = 16
_MARGIN = 3  # times the largest deviation that the float64 runs show
_UNDERFLOW = 1e-30
# The noise does not reach inside an op's gradient. So gradients may also be off by this share of
# the largest.
_GRADIENT_SLACK = 1e-4


def _noises():
    """None at all, and then pairs of opposite sign, which fall on both sides of any threshold."""
    yield np.zeros
    for seed in range(_NOISY_PAIRS):
        for sign in 1, -1:
            rng = np.random.default_rng(seed)
            yield lambda shape, rng=rng, sign=sign: sign * rng.normal(size=shape)


def _distance(a, b):
    """Zero between equal infinities and between NaNs, and infinite from those to anything else."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    with np.errstate(invalid="ignore"):
        distance = np.abs(a - b)
    is_same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(is_same, 0, np.where(np.isnan(distance), np.inf, distance))


def _wrong_elements(program, feed, actual, expected):
    """A description of the first result that rounding cannot explain, or None."""
    errors = [_distance(a, e) for a, e in zip(actual, expected, strict=True)]
    tolerances = [np.full(e.shape, _UNDERFLOW) for e in expected]
    if program.tape:
        tolerances[-1] += _GRADIENT_SLACK * np.abs(np.nan_to_num(expected[-1])).max()
    for noise in _noises():  # each run only widens the tolerances, so few are usually needed
        if all((error <= limit).all() for error, limit in zip(errors, tolerances, strict=True)):
            return None
        in_float64 = functools.partial(program, noise=noise)
        results = program.evaluate(in_float64, feed.x.astype(np.float64), feed.keep)
        for limit, result, original in zip(tolerances, results, expected, strict=True):
            np.maximum(limit, _MARGIN * _distance(result, original), out=limit)

    for index, (error, limit) in enumerate(zip(errors, tolerances, strict=True)):
        if (wrong := error > limit).any():
            excess = np.divide(error, limit, out=np.zeros_like(error), where=wrong)
            worst = np.unravel_index(excess.argmax(), excess.shape)
            return (
                f"result {index} is wrong in {wrong.sum()} of {wrong.size} elements: "
                f"{list(map(int, worst))} is {actual[index][worst]:.8g}, "
                f"not {expected[index][worst]:.8g} ± {limit[worst]:.2g}"
            )
    return None


def _missing_assertion(program, fast, feed):
    try:
        program.evaluate(fast, feed.x, feed.keep)
    except tf.errors.InvalidArgumentError as error:
        if ASSERTION not in error.message:
            raise
        return None
    return "an assertion fails in the original only"


def _difference(program, fast, feed):
    try:
        expected = program.evaluate(program, feed.x, feed.keep)
    except tf.errors.InvalidArgumentError as error:
        if ASSERTION in error.message:
            return _missing_assertion(program, fast, feed)
        if feed.x.size == 0:  # some of TensorFlow's ops refuse it, so nothing is right or wrong
            return None
        raise
    actual = program.evaluate(fast, feed.x, feed.keep)
    kinds = [[(y.dtype.name, y.shape) for y in results] for results in (actual, expected)]
    if kinds[0] != kinds[1]:
        return f"the results are {kinds[0]}, not {kinds[1]}"
    return _wrong_elements(program, feed, actual, expected)


def _native_ops(concrete):
    graph = concrete.graph.as_graph_def()
    bodies = [graph.node, *(function.node_def for function in graph.library.function)]
    return {node.op for body in bodies for node in body if node.op.startswith("TfBlocksparse")}


def _faults(program, optimize):
    def function(x, keep):
        return program(x, keep)

    if program.shapes == "declared":
        function = tf.function(function, program.signature)
    options = {"target": "stock"} if program.is_stock else {}
    fast = optimize(function, report=None, **options)
    first = program.feeds[0]
    examples = (tf.constant(first.x), tf.constant(first.keep))
    concrete = fast.get_concrete_function(
        *(examples if program.shapes == "static" else program.signature)
    )
    if program.is_stock and (native := _native_ops(concrete)):
        yield f"the graph holds {sorted(native)}"
    called = fast if program.shapes in ("static", "declared") else concrete
    for feed in program.feeds:
        try:
            difference = _difference(program, called, feed)
        except Exception:
            difference = traceback.format_exc(limit=-3)
        if difference:
            yield f"on {feed.name}: {difference}"


def faults(program, optimize=bs.optimize):
    """A line for each input on which `optimize` of the program differs from it, or raises."""
    try:
        return list(_faults(program, optimize))
    except Exception:
        return [f"while it is traced: {traceback.format_exc(limit=-3)}"]
