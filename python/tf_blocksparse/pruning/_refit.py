"""Fits what each matrix keeps, from the pruned model's inputs to the original's results."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tf_blocksparse.pruning._examples import Arrays
from tf_blocksparse.pruning._least_squares import Array, Moments, Regression
from tf_blocksparse.pruning._matrices import Matrix
from tf_blocksparse.pruning._network import Network, State, apply, as_rows, inputs_as_rows
from tf_blocksparse.pruning._plan import Plan
from tf_blocksparse.pruning._statistics import Statistics

# How fast the ridge grows with the inputs per row, so that few rows are not overfitted.
_CAUTION = 200

Fit = tuple[Array, Array]  # the weights, and what to add to the bias


def _solve(plan: Plan, regression: Regression) -> Array:
    (rows, runs), shape = plan.rows(), plan.matrix.shape
    weights = np.zeros((plan.matrix.size // shape[-1], shape[-1]), np.float32)
    for kept, columns in zip(plan.kept.T, plan.runs(1), strict=True):
        solved = regression.solve(np.repeat(kept, [len(run) for run in runs]), columns)
        weights[np.ix_(rows, columns)] = solved
    return weights


def _fit(plan: Plan, own: Statistics, pairs: list[tuple[State, State]]) -> Fit:
    matrix = plan.matrix
    rows = np.arange(0) if plan.is_gone else plan.rows()[0]
    # An output that a batch norm all but silences cannot make up for much.
    scale = np.broadcast_to(matrix.residual_scale, matrix.shape[-1])
    reach = np.float32(scale / (scale**2 + (0.1 * np.median(abs(scale))) ** 2 + 1e-30))
    node, residual, moments = matrix.nodes[0], matrix.residual, Moments(matrix.bias is not None)
    for (teacher, student), (chosen, weights) in zip(pairs, own.samples, strict=True):
        y = teacher[node.outputs[0]]
        if residual in teacher and np.prod(teacher[residual].shape) == np.prod(y.shape):
            # It also makes up for the error that the sum brings along.
            error = tf.reshape(teacher[residual] - student[residual], y.shape)
            y = y + error * tf.cast(reach, y.dtype)
        if len(chosen):
            x = inputs_as_rows(matrix, node, student[node.inputs[0]], chosen)
            moments.add(weights, x.take(rows, 1), as_rows(y)[chosen])
    (x_mean, y_mean), (gram, cross) = moments.finish()
    if plan.is_gone:
        return np.zeros_like(matrix.weights()), y_mean * plan.live[1]
    strength = 1 + _CAUTION * len(rows) / sum(len(chosen) for chosen, _ in own.samples)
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
    """Both models advance together, so only one layer's activations are held."""
    pairs = [(network.start(batch), network.start(batch)) for batch in batches]
    fits: dict[Matrix, Fit] = {}
    done, total = 0, sum(matrix.size for matrix in network.matrix_of.values())
    for advance, node in network.stages():
        matrix, x, y = network.matrix_of[node], node.inputs[0], node.outputs[0]
        kernel, no_shift = tf.constant(matrix.kernel.read()), np.zeros(matrix.shape[-1], np.float32)
        for teacher, student in pairs:
            advance(teacher)
            advance(student)
            teacher[y] = apply(node, teacher[x], kernel) + tf.cast(matrix.offset, y.dtype)
        if matrix in plans and len(matrix.nodes) == 1:
            fits[matrix] = _fit(plans[matrix], statistics[matrix], pairs)
        elif matrix in plans and matrix not in fits:  # one fit must serve all its uses
            plan = plans[matrix]
            fits[matrix] = _solve(plan, plan.regression(statistics[matrix].gram)), no_shift
        weights, shift = fits.get(matrix, (kernel, no_shift))
        kernel = tf.reshape(weights, matrix.shape)
        for _, student in pairs:
            student[y] = apply(node, student[x], kernel) + tf.cast(shift, y.dtype)
        progress((done := done + matrix.size) / total)
    return fits
