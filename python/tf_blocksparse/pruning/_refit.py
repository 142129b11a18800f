"""Fits the weights that stay, from the pruned model's inputs to the original's results.

The original is called the teacher, and the pruned model the student. The layers are fitted in
order, so each also makes up for the errors of those before it.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tf_blocksparse.pruning._least_squares import Array, Moments, Regression
from tf_blocksparse.pruning._matrices import Matrix
from tf_blocksparse.pruning._network import Network, State, apply_layer, as_rows, inputs_as_rows
from tf_blocksparse.pruning._plan import Plan
from tf_blocksparse.pruning._statistics import Statistics
from tf_blocksparse.pruning._subjects import Arrays

# How fast the ridge grows with the ratio of inputs to samples, so that few are not overfitted.
_RIDGE_GROWTH = 200

Fit = tuple[Array, Array]  # the weights, and what to add to the bias


def _solve(plan: Plan, regression: Regression) -> Array:
    """The matrix's new weights, solved for one column of blocks at a time."""
    (rows, groups), shape = plan.rows(), plan.matrix.shape
    weights = np.zeros((plan.matrix.size // shape[-1], shape[-1]), np.float32)
    for kept, columns in zip(plan.kept.T, plan.groups(1), strict=True):
        solved = regression.solve(np.repeat(kept, [len(group) for group in groups]), columns)
        weights[np.ix_(rows, columns)] = solved
    return weights


def _fit(plan: Plan, own: Statistics, pairs: list[tuple[State, State]]) -> Fit:
    """Fits one matrix. `pairs` has the teacher's state and the student's, for each batch."""
    matrix = plan.matrix
    rows = np.arange(0) if plan.is_gone else plan.rows()[0]
    # The inverse of the scale before the residual sum. It is damped, since an output that a batch
    # norm all but silences cannot make up for much.
    scale = np.broadcast_to(matrix.residual_scale, matrix.shape[-1])
    inverse_scale = np.float32(scale / (scale**2 + (0.1 * np.median(abs(scale))) ** 2 + 1e-30))
    node, residual = matrix.nodes[0], matrix.residual
    moments = Moments(is_centred=matrix.bias is not None)
    for (teacher, student), (chosen, weights) in zip(pairs, own.samples, strict=True):
        y = teacher[node.outputs[0]]
        if residual in teacher and np.prod(teacher[residual].shape) == np.prod(y.shape):
            # The layer also makes up for the error that the residual has by now.
            error = tf.reshape(teacher[residual] - student[residual], y.shape)
            y = y + error * tf.cast(inverse_scale, y.dtype)
        if len(chosen):
            x = inputs_as_rows(matrix, node, student[node.inputs[0]], chosen)
            moments.add(weights, x.take(rows, 1), as_rows(y)[chosen])
    (x_mean, y_mean), (gram, cross) = moments.finish()
    if plan.is_gone:
        return np.zeros_like(matrix.weights()), np.where(plan.live[1], y_mean, 0)
    strength = 1 + _RIDGE_GROWTH * len(rows) / sum(len(chosen) for chosen, _ in own.samples)
    solved = _solve(plan, Regression(gram, cross, matrix.weights()[rows], strength))
    shift = y_mean - x_mean @ solved[rows]
    if matrix.bias:
        shift[plan.silenced] = -matrix.bias.read().ravel()[plan.silenced]
    return solved, shift


def refit(
    network: Network,
    plans: dict[Matrix, Plan],
    statistics: dict[Matrix, Statistics],
    batches: list[Arrays],
    progress: Callable[[float], None],
) -> dict[Matrix, Fit]:
    """Fits all matrices. Both models advance together, so only one layer's activations are held."""
    pairs = [(network.start(batch), network.start(batch)) for batch in batches]
    fits: dict[Matrix, Fit] = {}
    done, total = 0, sum(matrix.size for matrix in network.matrix_of.values())
    for advance, node in network.stages():
        matrix, x, y = network.matrix_of[node], node.inputs[0], node.outputs[0]
        kernel = tf.constant(matrix.kernel.read())
        no_shift = np.zeros(matrix.shape[-1], np.float32)
        for teacher, student in pairs:
            advance(teacher)
            advance(student)
            teacher[y] = apply_layer(node, teacher[x], kernel) + tf.cast(matrix.offset, y.dtype)
        if matrix in plans and len(matrix.nodes) == 1:
            fits[matrix] = _fit(plans[matrix], statistics[matrix], pairs)
        elif matrix in plans and matrix not in fits:  # one fit must serve all its uses
            plan = plans[matrix]
            fits[matrix] = _solve(plan, plan.regression(statistics[matrix].gram)), no_shift
        weights, shift = fits.get(matrix, (kernel, no_shift))
        kernel = tf.reshape(weights, matrix.shape)
        for _, student in pairs:
            student[y] = apply_layer(node, student[x], kernel) + tf.cast(shift, y.dtype)
        done += matrix.size
        progress(done / total)
    return fits
